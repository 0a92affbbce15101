import io
import pickle
import random
import struct
import tracemalloc
import zipfile
import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from PIL import Image

from ferrule import FileError
from ferrule.cli.inputs import read_input
from ferrule.engine.networks.graph import Input

MATRIX = np.array([[0, 1.5, -2], [3.25, 0.1, 1000]], np.float32)
CSV = "0,1.5,-2\n3.25,0.1,1000\n"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(contents, shape=("rows", "columns"), dtype="float32", name="x"):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        array = read_input(path, Input("x", dtype, shape), notes.append)
        assert (array.dtype.name, array.flags.c_contiguous) == (dtype, True)
        assert array.dtype.isnative
        return array

    return read


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def picture(pixels, kind="PNG", **options):
    return saved(Image.fromarray(pixels).save, kind, **options)


def deep_png(pixels, size=None, extra=()):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", *size or (width, height), 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + header, *extra, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


SAME_MATRIX = {
    "csv": CSV,
    "tabs": CSV.replace(",", "\t"),
    "aligned": "    0  1.5    -2\n 3.25  0.1  1000",
    "comma and space": CSV.replace(",", ", "),
    "decimal commas": "0;1,5;-2\n3,25;0,1;1000\n",
    "decimal commas and tabs": "0\t1,5\t-2\n3,25\t0,1\t1000\n",
    "decimal commas and spaces": "0 1,5 -2\n3,25 0,1 1000\n",
    "quoted decimal commas": '0,"1,5",-2\n"3,25","0,1",1000\n',
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 without a bom": CSV.encode("utf-16-be"),
    "crlf and blank lines": "\r\n0,1.5,-2,\r\n,,,\r\n3.25,0.1,1000,\r\n\r\n",
    "title and header": "Größe 7\n\na,b,c\n".encode("cp1252") + CSV.encode(),
    "comment": "# made by savetxt\n" + CSV,
    "pandas": ",0,1,2\n0,0,1.5,-2\n1,3.25,0.1,1000\n",
    "labels and closing commas": ",a,b,c,\n0,0,1.5,-2,\n1,3.25,0.1,1000,\n",
    "pandas and closing commas": ",0,1,2,\n0,0,1.5,-2,\n1,3.25,0.1,1000,\n",
    "utf-32": CSV.encode("utf-32"),
    "old mac": CSV.replace("\n", "\r"),
    "declared separator": "sep=;\n0;1,5;-2\n3,25;0,1;1000\n",
    "comments of all kinds": "#x,y,z\n#####\n#Important!\n#1,2,3\n" + CSV + "#END\n#rows,2\n",
    "labels that start with #": ",a,b,c\n#1,0,1.5,-2\nv1.0,3.25,0.1,1000\n",
    "copied from a web page": CSV.replace(",", "\xa0"),
    "typographic minus": CSV.replace("-", "\u2212"),
    "npy": saved(np.save, MATRIX),
    "fortran": saved(np.save, np.asfortranarray(MATRIX)),
    "big-endian": saved(np.save, MATRIX.astype(">f4")),
    "extra batch": saved(np.save, MATRIX[None]),
    "npz": saved(np.savez_compressed, other=MATRIX + 1, x=MATRIX),
    "safetensors": safetensors.numpy.save({"only": MATRIX}),
    "raw.pb": onnx.numpy_helper.from_array(MATRIX).SerializeToString(),
    "listed.pb": onnx.helper.make_tensor("x", 1, (2, 3), MATRIX.ravel()).SerializeToString(),
}


@pytest.mark.parametrize("form", SAME_MATRIX)
def test_every_form_gives_the_same_matrix(read, notes, form):
    np.testing.assert_array_equal(read(SAME_MATRIX[form], name=form), MATRIX, strict=True)
    assert not any("rounded" in note for note in notes)


@pytest.mark.parametrize(
    ("contents", "note"),
    [
        ("1,2,\n3,4,\n", "the empty cells after column 2 were skipped"),
        (",1,2\n,3,4\n", "the empty cells before column 2 were skipped"),
        ("1,2\n,\n3,4\n", "line 2 was skipped"),
        ("1\t2\n3\t4\n\t\n", "line 3 was skipped"),
    ],
)
def test_empty_cells_that_may_be_missing_values_are_not_skipped_unsaid(read, notes, contents, note):
    assert read(contents).tolist() == [[1, 2], [3, 4]]
    assert [note in each for each in notes] == [True]


@pytest.mark.parametrize(
    ("contents", "dtype", "message"),
    [
        ("1,2\n3\n4,5\n", "float32", "line 2 has 1 values, but other lines have 2"),
        ("1,2\n\n3,x\n", "float32", "line 3, column 2: expected a number, got 'x'"),
        ("oops,2\n3,4\n", "float32", "line 1, column 1: expected a number, got 'oops'"),
        ("#N/A,2\n3,4\n", "float32", "line 1, column 1"),
        ("1;2\n#NV;3\n4;5\n", "float32", "line 2, column 1: .* '#NV'"),
        ("#NV;3\n4;5\n", "float32", "line 1, column 1"),
        ("1;2\n#NV;#NV\n", "float32", "line 2, column 1"),
        ("1\n#NV\n2\n", "float32", "line 2, column 1"),
        ("1\n#N/D\n", "float32", "line 2, column 1"),
        ("1\n#¡VALOR!\n".encode("cp1252"), "float32", "line 2, column 1"),
        ("1\n#ДЕЛ/0!\n", "float32", "line 2, column 1"),
        ("1\t2\n#####\t3\n", "float32", "line 2, column 1"),
        ("1,2\n#Error,3\n", "float32", "line 2, column 1.* put a space after the #"),
        ('value\n""\n1\n', "float32", "line 2: .* an empty cell"),
        ("Err:502\n1\n", "float32", "line 1, column 1"),
        ("$1,$2\n3,4\n", "float32", "line 1, column 1"),
        ("(5)\n3\n", "float32", "line 1, column 1"),
        *(
            (f"{first}\n2\n3\n", "float32", "line 1, column 1")
            for first in ("about 1.5", "Approx. 2", "USD 5", "R$5", "O.5", "<NA>", "NaT", "\u221e")
        ),
        ("1\n#Error\n3\n", "float32", "line 2, column 1"),
        ("1,2\n###,###\n3,4\n", "float32", "line 2, column 1"),
        ("\u20135\n3\n", "float32", "line 1, column 1"),
        ("oops,,2\n3,4,5\n", "float32", "line 1, column 1"),
        ("1\u202f234\n5\u202f678\n", "float32", "line 1 .* thousands"),
        ("1\xa0234,5\n", "float32", "line 1 .* thousands"),
        ("3.141\u2009592\n", "float32", "line 1 .* thousands"),
        ("1 234\n12 000\n", "float32", "line 2 has '12 000', which could be one value"),
        ("1,234.5\n2,045.1\n", "float32", "line 2 .* could be one value"),
        ("1,5\n2,05\n", "float32", "line 2 .* could be one value"),
        ("1,,3\n4,5,6\n", "float32", "line 1, column 2: .* an empty cell"),
        ("a,b,c\n1,2,\n4,5,\n", "float32", "the column 'c' is empty in every row"),
        ("a,b,c\n,2,3\n,5,6\n", "float32", "the column 'a' is empty in every row"),
        (",a,b\n0,1,\n1,4,\n", "float32", "the column 'b' is empty in every row"),
        (",0,1\n0,1,\n1,4,\n", "float32", "an empty cell"),
        ("1,234\t5\n", "float32", "line 1 has '1,234'.* decimals or thousands"),
        ("1.234;2,5\n", "float32", "one decimal mark"),
        ("1,2\n3,4.5\n", "int32", "line 2, column 2 is 4.5, but int32 holds the whole numbers"),
        ("1,300\n", "uint8", "line 1, column 2 is 300"),
        ("1,70000\n", "float16", "line 1, column 2 is 70000"),
        ("1e999\n", "float64", "line 1: 1e999 is too large"),
        ("a,b\n", "float32", "line 1, column 1"),
        ("", "float32", "empty"),
        (b"\1\2\3\0\4", "float32", "expected text, an image"),
        (saved(np.save, np.array([[-1]])), "uint64", r"element \[0, 0\] is -1"),
        (saved(np.save, np.array([[2.0**63]])), "int64", "int64 holds"),
        (saved(np.save, np.array([[np.nan]])), "int8", "is nan"),
        (saved(np.save, np.array([[2]])), "bool", "from 0 to 1"),
        (saved(np.save, np.array([[1j]])), "float32", "real numbers"),
        (saved(np.save, np.zeros((2, 2, 2))), "float32", r"expected the shape \[rows, columns\]"),
        (saved(np.save, np.array([{}])), "float32", "pickle"),
        (pickle.dumps(MATRIX), "float32", "pickle"),
        (saved(np.savez, a=MATRIX, b=MATRIX), "float32", "one named 'x', but it holds 'a', 'b'"),
        (SAME_MATRIX["npy"][:-1], "float32", "describes 24 bytes of data, but it holds 23"),
        (SAME_MATRIX["npy"].replace(b"3), }" + b" " * 9, b"9999999999), }"), "int8", "holds 24"),
        (SAME_MATRIX["safetensors"][:-1], "float32", "cut short"),
        (b"P5 9000 9000 255 ", "float32", "pixels is 81,000,000, but the limit"),
        (b"P5 4000 4000 255 ab", "float32", "16,000,000 values, but it holds 2"),
        (deep_png(np.zeros((1, 1, 1)), (9000, 9000)), "float32", "limit"),
        (deep_png(np.zeros((1, 1, 1)), (90000, 90000)), "float32", "limit"),
        (picture(np.zeros((2, 2, 4), np.uint8)), "float32", "transparent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_faithfully_is_refused(read, contents, dtype, message):
    with pytest.raises(FileError, match=message):
        read(contents, dtype=dtype)


def test_a_declared_separator_keeps_a_column_whole(read):
    assert read("sep=;\n1,5\n2,5\n").tolist() == [[1.5], [2.5]]
    assert read("sep=,\n1,05\n").tolist() == read("1,05\n", ("n", 2)).tolist() == [[1, 5]]


@pytest.mark.parametrize(
    ("contents", "expected", "note"),
    [
        ("1 234\n5 678\n", [[1, 234], [5, 678]], "was read as several values"),
        ("Preis\n1,5\n2,5\n", [[1, 5], [2, 5]], "was read as several values"),
        ("1\n\n2\n", [[1], [2]], "line 2 was skipped"),
        ("1\n#BLOCK\n2\n", [[1], [2]], "line 2 was skipped"),
        ("1,2\n#3,4\n", [[1, 2]], "line 2 was skipped"),
        ('"V1"\n"1" 7\n"2" 8\n', [[1, 7], [2, 8]], "the first column has no name"),
    ],
)
@pytest.mark.parametrize("block", [1, 2, 100])
def test_a_doubtful_reading_is_noted(read, notes, contents, expected, note, block, monkeypatch):
    monkeypatch.setattr("ferrule.cli.inputs.text._BLOCK_CHARACTERS", block)
    assert read(contents).tolist() == expected
    assert note in notes[-1]


@pytest.mark.parametrize("block", [1, 20])
@pytest.mark.parametrize("form", [x for x, text in SAME_MATRIX.items() if isinstance(text, str)])
def test_the_end_of_a_block_changes_nothing(read, notes, form, block, monkeypatch):
    read(SAME_MATRIX[form])
    expected = notes.copy()
    notes.clear()
    monkeypatch.setattr("ferrule.cli.inputs.text._BLOCK_CHARACTERS", block)
    np.testing.assert_array_equal(read(SAME_MATRIX[form]), MATRIX)
    assert notes == expected


@pytest.mark.parametrize(
    ("start", "row", "last", "message"),
    [
        ("", "1,2\n", "3,4,5", "has 3 values"),
        ("", "1,2\n", "#NV,4", "column 1"),
        ("", "1,2\n", "3,1e999", "too large"),
        ("", "1,2\n", "3,70000", "column 2 is 70000"),
        ("", "1,2,\n", "3,,", "column 2: .* an empty cell"),
        ("", ",1,2\n", "3,4,5", "has a value where"),
        ("", "1.5;2\n", "1,5;2", "has '1,5'; use one decimal mark"),
        ("", "1\t2\n", "1,500\t2", "has '1,500', where"),
        (",a,b\n", "r,1,2\n", "Total", "has 0 values"),
    ],
)
def test_a_fault_far_down_is_found_with_its_line(read, start, row, last, message):
    with pytest.raises(FileError, match=f"line {40_001 + bool(start)}.*{message}"):
        read(start + row * 40_000 + last, dtype="float16")


@pytest.mark.parametrize("header", ["PM 2.5", "sensor 1", "CA1", "About", "l2", "USD"])
def test_a_single_columns_header_may_hold_a_number(read, header):
    assert read(f"{header}\n2\n3\n").tolist() == [[2], [3]]


@pytest.mark.parametrize(("row", "columns"), [("7\n", 1), ("0,5;" * 9 + "0,5\n", 10)])
def test_memory_follows_the_array(read, row, columns):
    contents = (row * (500_000 // columns)).encode()
    tracemalloc.start()
    try:
        array, (_, peak) = read(contents), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert array.shape == (500_000 // columns, columns)
    assert peak < 4 * array.nbytes


def test_a_pytorch_archive_is_refused(read):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(1))
    with pytest.raises(FileError, match="pickle"):
        read(file.getvalue())


def test_rounding_is_noted(read, notes):
    assert read(saved(np.save, np.array([[0.5, np.inf]]))).tolist() == [[0.5, np.inf]]
    assert not notes
    assert read(saved(np.save, np.array([[0.1]]))) == np.float32(0.1)
    assert read("16777217") == 16777216
    assert read("1.001", dtype="bfloat16") == ml_dtypes.bfloat16(1)
    assert [("1 values were rounded" in note) for note in notes] == [True] * 3


def test_a_float32_as_it_is_printed_is_not_rounded(read, notes):
    values = np.random.default_rng(0).integers(1 << 23, 255 << 23, 2000, np.uint32).view(np.float32)
    for spell in (str, "{:.9g}".format, "{:.18e}".format):
        np.testing.assert_array_equal(read("\n".join(map(spell, values)), ("n",)), values)
    assert not notes


def test_text_keeps_large_integers_and_signed_zero(read):
    assert read(f"{2**63 - 1},-5", dtype="int64").tolist() == [[2**63 - 1, -5]]
    assert read(f"{2**64 - 1}", dtype="uint64").tolist() == [[2**64 - 1]]
    assert read("9007199254740993.0", dtype="int64").tolist() == [[2**53 + 1]]
    assert np.signbit(read("-0,0")).tolist() == [[True, False]]
    assert read("TRUE,false", dtype="bool").tolist() == [[True, False]]


def test_shapes_gain_a_batch_or_become_a_vector(read):
    assert read(CSV, ("batch", 2, 3)).shape == (1, 2, 3)
    assert read(CSV, ("batch", 6)).tolist() == [MATRIX.ravel().tolist()]
    assert read("1\n2\n3\n", ("n",)).tolist() == read("1,2,3", ("n",)).tolist() == [1, 2, 3]
    assert read("7", ()).shape == ()
    np.testing.assert_array_equal(read("0,1,2\n" + CSV, (2, 3)), MATRIX)


GREY = np.array([[0, 51, 255], [102, 1, 204]], np.uint8)
SAME_IMAGE = {
    "binary pgm": picture(GREY, "PPM"),
    "text pgm": "P2\r\n# a comment\r\n3 2\r\n255\r\n0 51 255\r\n102 1 204\r\n",
    "16-bit pgm": b"P5 3 2 65535\n" + (GREY.astype(int) * 257).astype(">u2").tobytes(),
    "pgm up to 510": b"P5 3 2 510\n" + (GREY.astype(int) * 2).astype(">u2").tobytes(),
    "png": picture(GREY),
    "16-bit png": picture(GREY.astype(np.uint16) * 257),
    "16-bit colour png": deep_png(np.dstack([GREY.astype(int) * 257] * 3)),
    "grey as colour": picture(np.dstack([GREY] * 3)),
    "opaque alpha": picture(np.dstack([GREY] * 3 + [np.full_like(GREY, 255)])),
    "palette": saved(Image.fromarray(GREY).convert("P").save, "PNG"),
}


@pytest.mark.parametrize("form", SAME_IMAGE)
def test_every_form_gives_the_same_image(read, notes, form):
    expected = (GREY / 255).astype(np.float32)
    for shape in [(2, 3), ("n", 2, 3), ("n", 1, 2, 3), ("n", 2, 3, 1), ("n", 6)]:
        wanted = expected.reshape([1 if extent == "n" else extent for extent in shape])
        np.testing.assert_array_equal(read(SAME_IMAGE[form], shape), wanted, strict=True)
    assert not notes


def test_colour_follows_the_inputs_layout(read, notes):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    for file in (picture(pixels), picture(pixels, "PPM")):
        np.testing.assert_array_equal(read(file, ("n", "h", "w", 3), "uint8")[0], pixels)
        planes = read(file, ("n", 3, "h", "w"), "uint8")[0]
        np.testing.assert_array_equal(planes, pixels.transpose(2, 0, 1))
    assert not notes
    grey = np.asarray(Image.fromarray(pixels).convert("L"))
    np.testing.assert_allclose(read(picture(pixels), ("n", 4, 5), "int32"), grey[None], atol=1)
    assert "turned to grey" in notes[0]


def test_sixteen_bits_are_all_kept(read):
    pixels = np.random.default_rng(0).integers(0, 65535, (2, 5, 4))
    for channels in (1, 2, 3, 4):
        part = pixels[..., :channels]
        np.testing.assert_array_equal(read(deep_png(part), part.shape, "uint16"), part)
    with pytest.raises(FileError, match="uint8 holds"):
        read(deep_png(pixels), pixels.shape, "uint8")


def test_a_sixteen_bit_image_is_turned_upright(read):
    upright, exif = np.random.default_rng(0).integers(0, 65535, (2, 5, 3)), Image.Exif()
    exif[0x0112] = 6
    file = deep_png(np.rot90(upright), extra=[b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")])
    np.testing.assert_array_equal(read(file, upright.shape, "uint16"), upright)


def test_a_jpeg_is_turned_upright(read):
    upright = np.kron([[0, 255, 0], [0, 0, 255]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    file = picture(np.rot90(upright).copy(), "JPEG", exif=exif, quality=100)
    np.testing.assert_allclose(read(file), upright / 255, atol=0.01)


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused(read):
    generator, refused = random.Random(0), 0
    samples = [*{**SAME_MATRIX, **SAME_IMAGE}.items(), ("jpeg", picture(GREY, "JPEG"))]
    for name, contents in samples * 30:
        data = bytearray(contents.encode() if isinstance(contents, str) else contents)
        start = generator.randrange(len(data))
        data[start : start + generator.choice([0, 1, 1, 1, 99])] = generator.randbytes(1)
        try:
            assert read(data, name=name).ndim == 2
        except FileError:
            refused += 1
    assert refused > 500
