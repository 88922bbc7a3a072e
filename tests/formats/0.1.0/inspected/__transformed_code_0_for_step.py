# What Dynamo runs in place of step (0/0). A breakpoint here is not hit.
# __compiled_fn_2_0ea7ac0c_821c_4fc3_a0f8_80baff841bfe is __compiled_fn_2.captured_graph.py
def __transformed_code_0_for_step(x):
    tmp_1 = __import_torch_dot__dynamo_dot_utils.record_pregraph_bytecode_enter
    tmp_2 = tmp_1()
    tmp_3 = __import_torch_dot__dynamo_dot_utils.record_pregraph_bytecode_exit
    tmp_3(tmp_2)
    graph_out_0 = __compiled_fn_2_0ea7ac0c_821c_4fc3_a0f8_80baff841bfe(x)
    _t1 = __builtins_dict___1['print']
    _t2 = graph_out_0[0]
    del graph_out_0
    return __resume_at_42_3([], [], _t1('halfway', _t2), _t2)


# The rest of the function, after the break.
def __resume_at_42_3(__nested_resume_fns, __nested_frame_values, ___stack0, x):
    return x * 2
