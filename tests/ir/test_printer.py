from ferrule import lang as T


def test_a_script_shows_types_launches_and_precedence():
    @T.prim_func
    def shift(x: T.Buffer(("n", 4), "float32"), by: T.int32):
        T.device_entry()
        row = T.cta_id([x.shape[0]])
        T.thread_id([1])
        for column in T.serial(4, unroll=True):
            if not (row < by or by - (row - column) == 0):
                x[row, column] = -(x.view(-1)[(row + by) * 4] + 1)

    assert shift.script().splitlines() == [
        "@T.prim_func",
        'def shift(x: T.Buffer((n, 4), "float32"), by: T.int32):',
        '    with T.launch("shift_kernel", grid=[n, 1, 1], block=[1, 1, 1]):',
        "        row: T.int32 = T.block_index_x()",
        "        for column in T.serial(0, 4, 1, unroll=True):",
        "            if not (row < by or by - (row - column) == 0):",
        "                x_extent: T.int64 = T.int64(n) * T.int64(4)",
        "                x[row, column] = -(x.view(x_extent)[(row + by) * 4] + 1.0)",
    ]
