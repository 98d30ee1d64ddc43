"""Delimited text as programs write it: styles of quoting, separators, and headers that are absent or short."""

import csv
import io
import lzma
import random

import pytest

from liftline import UsageError, storage
from liftline.config.read_options import ReadOptions
from liftline.ingest.formats import csv as csv_format
from liftline.ingest.formats.base import FileSource, FileSpan
from liftline.ingest.splits import FileSplit, ReadPlan, number_rows
from liftline.ingest.table import Table


def read(tmp_path, content, names, file="a.csv", **options):
    (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    batches = Table.from_path(str(tmp_path / file), ReadOptions(**options)).batches(names)
    return [tuple(row[name] for name in names) for batch in batches for row in batch.to_pylist()]


def doubled(value, separator):
    needs_quotes = any(mark in value for mark in (separator, '"', "\n"))
    return '"{}"'.format(value.replace('"', '""')) if needs_quotes else value


def backslashed(value, separator):
    """As Spark writes: a backslash is an escape only within quotes."""
    needs_quotes = any(mark in value for mark in (separator, '"', "\n"))
    return '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"')) if needs_quotes else value


def unquoted(value, separator):
    return value


WITH_QUOTES = ['Monitor 27" black', 'Single 7"', '"Unfinished title', '"Weird Al" live', 'a\\b 5"', "C:\\dir\\"]
NEEDING_QUOTES = ['"Heroes"', '{"a":"x","b":2}', '["a","b"]', "two\nlines", "a,b\tc::d"]
STYLES = {doubled: WITH_QUOTES + NEEDING_QUOTES, backslashed: WITH_QUOTES + NEEDING_QUOTES, unquoted: WITH_QUOTES}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("separator", [",", "\t", "::"])
@pytest.mark.parametrize("seed", range(4))
def test_any_style_of_quoting_gives_the_values_wherever_the_file_is_cut(tmp_path, monkeypatch, style, separator, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(csv_format, "BATCH_BYTES", generator.choice([64, 1000, 1 << 20]))
    share = generator.choice([0.03, 0.9])
    items = [generator.choice(STYLES[style]) if generator.random() < share else f"Song {n}" for n in range(200)]
    order = generator.sample(["user", "item", "time"], 3)
    rows = [{"user": f"u{n}", "item": item, "time": f"t{n}"} for n, item in enumerate(items)]
    lines = [order, *([style(row[name], separator) for name in order] for row in rows)]
    ending = generator.choice(["\n", "\r\n"])
    (tmp_path / "a.csv").write_bytes("".join(separator.join(line) + ending for line in lines).encode())

    source = FileSource(storage.find(str(tmp_path))[0], expected_columns=frozenset(order))
    splits = [*number_rows(FileSplit(source.file, 0, plan=ReadPlan().naming(order)).cut(300))]
    assert [split.first_row for split in splits[1:]] == [
        int(next(split.batches(["user"]))["user"][0].as_py()[1:]) for split in splits[1:]
    ]
    for spans in ([FileSpan()], [split.span for split in splits]):
        batches = [parsed for span in spans for parsed in csv_format.read(source, span, order)]
        assert [row for parsed in batches for row in parsed.batch.to_pylist()] == rows


@pytest.mark.parametrize("style", STYLES)
def test_the_first_quote_may_come_after_any_sample(tmp_path, style):
    items = ["Song"] * 120_000 + ['"Unfinished title', "Song", 'Single 7"']
    text = "user\titem\tn\n" + "".join(f"u\t{style(item, chr(9))}\t1\n" for item in items)
    assert read(tmp_path, text, ["item"], "a.tsv") == [(item,) for item in items]


def test_a_file_with_escaped_quotes_escapes_its_backslashes_too(tmp_path):
    text = 'id,x\n1,"a\\\\b, c"\n2,"5\\" disk"\n3,\\N\n'
    assert read(tmp_path, text, ["x"]) == [("a\\b, c",), ('5" disk',), ("\\N",)]
    assert read(tmp_path, 'id,x\n1,"a\\\\b, c"\n2,"C:\\"\n', ["x"], "b.csv") == [("a\\\\b, c",), ("C:\\",)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('x,y\n1,"2\n3,4\n5,6\n', ['"2', "4", "6"]),
        ('x,y\n1,"big\n2,a\n3,b\n4,c\n5,5" disk\n', ['"big', "a", "b", "c", '5" disk']),
        ('x,y,z\n1,"Open,2\n5,Single 7",6\n', ['"Open', 'Single 7"']),
        ('x,y,z\n1,"Open,\n5,Single 7",\n', ['"Open', 'Single 7"']),
        ('x, y, z\n1, "Open, 2\n5, Single 7", 6\n', ['"Open', 'Single 7"']),
        ('x,y,z\n1,"Open,2\n3,4,5\n6,7,8"\n', ['"Open', "4", "7"]),
        ('x\ty\n"Open\tSingle 7"\n1\t"a\tb"\n', ['Single 7"', "a\tb"]),
        ('"x" "y"\n"1" 5 "7\\""\n"2" 6 "a b"\n"3" 7 NA\n', ['7"', "a b", "NA"]),
        ('x,y\n1,"Main St 5\nBerlin, DE"\n2,"a" \n', ["Main St 5\nBerlin, DE", "a"]),
        ('x,y\n1,"\\""\nb"\n2,"c\\\\,"\n', ['\\"\nb', "c\\\\,"]),
        ('x, y\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ('x,y\r1,"a\rb"\r2,5" disk\r', ["a\rb", '5" disk']),
    ],
)
def test_a_stray_quote_is_part_of_its_value(tmp_path, text, values):
    assert [y for _, y in read(tmp_path, text, ["x", "y"])] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('y\n"ann\nbo"\njo\n', "swallows whole rows"),
        ('x,y\n1,"a, b\n2, c\n3, d\n4, e\n5, f"\n', "swallows whole rows"),
        ('x,y\n1,"big\n' + "2,a\n" * 20 + 'short\n5,7"\n', "has one field"),
        ('x\ty\n1\t"Dear Ann,\nregards\tBo"\n', "swallows whole rows"),
        ('x,y\n1,"a"\n2,"cut o', "cut off"),
    ],
)
def test_quotes_that_leave_the_rows_in_doubt_stop_the_run(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text, ["y"])


CLICKS = [("17", "22"), ("20", "4"), ("17", "3")]


@pytest.mark.parametrize(
    ("file", "text", "options"),
    [
        ("ratings.dat", "17::22::1\n20::4::1\n17::3::5\n", {"columns": "user,item,rating"}),
        ("ratings.x", "17::22::1\n20::4::1\n17::3::5", {"columns": ["user", "item", "rating"], "separator": "::"}),
        ("000000_0", "17\x0122\n20\x014\n17\x013\n", {"columns": "user,item"}),
        ("edges.txt", "\ufeff17 22\n20 4\n17 3\n", {"columns": "user,item"}),
        ("u.data", "17\t22\t\n20\t4\t\n17\t3\t\n", {"columns": "user,item"}),
        ("a.csv", "user¦item\n17¦22\n20¦4\n17¦3\n", {"separator": "¦"}),
        ("a.csv", "user||item\n17||22\n20||4\n17||3\n", {"separator": "||"}),
        ("part-00000", "user,item\n17,22\n20,4\n17,3\n", {}),
        ("a.log", "user,item\n17,22\n20,4\n17,3\n", {"format": "csv"}),
        (
            "a.txt",
            '{"user": "17", "item": "22"}\n{"user":"20","item":"4"}\n{"user":"17","item":"3"}',
            {"format": "json"},
        ),
        ("shop.inter", "user:token\titem:token\tn:float\n17\t22\t1\n20\t4\t1\n17\t3\t1\n", {}),
        ("a.csv", "user,item\n17,22,\n20,4,\n17,3,\n", {}),
        # A header is never data, whatever --columns says.
        ("a.csv", "user,item\n17,22\n20,4\n17,3\n", {"columns": "user,item"}),
        ("shop.inter", "uid:token\tiid:token\n17\t22\n20\t4\n17\t3\n", {"columns": "user,item"}),
        ("a.csv", "item,user\n22,17\n4,20\n3,17\n", {"columns": "user,item"}),
        ("a.csv", "Clicks\n\nuser,item\n17,22\n20,4\n17,3\n", {"columns": "user,item,rating"}),
        # R's write.table
        ("a.txt", '"user" "item"\n"1" 17 22\n"2" 20 4\n"3" 17 3\n', {}),
        ("a.tsv", "user\titem\n4\t17\t22\n9\t20\t4\n2\t17\t3\n", {"columns": "row,user,item"}),
        ("a.tsv", "user\titem\n17\t22\t1\n20\t4\t1\n17\t3\t1\n", {"columns": "user,item,extra"}),
        ("a.tsv", "age\tuser\titem\n1\t30\t17\t22\n2\t30\t20\t4\n3\t41\t17\t3\n", {}),
        ("a.csv", '"user","item"\n"4",17,22\n"9",20,4\n"2",17,3\n', {}),
        ("a.csv", '"age","user","item"\n"a",5,17,22\n"b",5,20,4\n"c",6,17,3\n', {}),
    ],
)
def test_separators_and_headers_of_other_programs(tmp_path, file, text, options):
    assert read(tmp_path, text, ["user", "item"], file, **options) == CLICKS


def test_row_names_are_found_although_the_last_column_starts_blank(tmp_path):
    text = '"id"\t"age"\t"note"\n' + "".join(f'"{n}"\t{n + 5000}\t30\t{"late" * (n > 500)}\n' for n in range(1, 600))
    assert read(tmp_path, text, ["id", "age"]) == [(str(n + 5000), "30") for n in range(1, 600)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id\tx", "{n}\t1\t5"),
        ("id\tx", "u{n}\t1\t5"),
        ("id\tx", "{n}\t500{n}\t"),
        ('"id"\t"x"', '"u{n}"\t1\t5'),
        ('"id"\t"x"', '"{n}"\t"1"\t"5"'),
        ('"id"\t"x"', '"{n}"\t1\t'),
    ],
)
def test_a_field_without_a_name_that_may_be_the_first_or_the_last_stops_the_run(tmp_path, header, row):
    with pytest.raises(UsageError, match="--columns"):
        read(tmp_path, "\n".join([header, *(row.format(n=n) for n in range(1, 50))]), ["id", "x"])


def test_a_separator_between_escaped_quotes_is_no_further_field(tmp_path):
    value = '{"a":"x","b":2}'
    text = "id,x\n" + "".join(f"{n},{backslashed(value, ',')}\n" for n in range(9))
    assert read(tmp_path, text, ["x"]) == [(value,)] * 9


def test_a_late_value_after_a_trailing_separator_stops_the_run(tmp_path):
    with pytest.raises(UsageError, match="--columns"):
        read(tmp_path, "id,x\n" + "17,22,\n" * 200_000 + "17,22,5\n" * 9, ["id", "x"])


def test_two_backslashes_stop_the_run_only_where_spark_may_have_doubled_them(tmp_path):
    text = 'id,x,y\n1,"a,b\\\\c",d\\\\e\n'
    with pytest.raises(UsageError, match=r"two backslashes.*Parquet"):
        read(tmp_path, text, ["x"])
    assert read(tmp_path, text, ["y"]) == [("d\\\\e",)]
    from_r = '"x" "y"\n"1" "a\\\\b" 1\n"2" "5\\" disk\\" 2\n'
    assert read(tmp_path, from_r, ["x", "y"], "r.txt") == [("a\\\\b", "1"), ('5" disk\\', "2")]


@pytest.mark.parametrize("offset", [0, 1])
def test_values_spelled_like_two_columns_are_data(tmp_path, offset):
    rows = [(f"u{n}", ["treatment", "control"][(n + offset) % 2], "no" if n % 3 else "converted") for n in range(30)]
    names = ["id", "treatment", "converted"]
    for header in ([], [names]):
        text = "\n".join(map(",".join, header + rows))
        assert read(tmp_path, text, names, f"{len(header)}.csv", columns=names) == rows


def test_a_value_spelled_like_a_column_does_not_make_a_header(tmp_path):
    rows = read(tmp_path, "1,treatment,0\n2,control,1\n", ["treatment"], columns="id,treatment,y")
    assert rows == [("treatment",), ("control",)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("17,22\n20,4\n", {}, "no column 'user'.*name its columns with --columns"),
        ("17,22,1\n20,4,1\n", {"columns": "user,item"}, "gives 2 names and they do not fit these 3"),
        ("guest,hat\n20,cap\n21,cap\n", {"columns": "user,item"}, "may be a header or data"),
        ("customer,product\nu1,p1\nu2,p1\n", {"columns": "user,item"}, "may be a header or data"),
        ("customer,product\n" + "ann,hat\nbo,cap\n" * 10, {"columns": "user,item"}, "may be a header or data"),
        ("user,spend\n1,3,5\n2,4,25\n", {}, "has 3 fields, where the header has 2"),
        ("user,item\n1,2\n", {"format": "cvs"}, "--format cannot be 'cvs'"),
        ("user,item\n1,2\n", {"separator": "tabs"}, "--separator cannot be 'tabs'"),
    ],
)
def test_a_layout_in_doubt_names_the_option(tmp_path, text, options, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text, ["user"], **options)


def test_compression_is_known_by_the_first_bytes(tmp_path):
    assert read(tmp_path, lzma.compress(b"x\n1\n"), ["x"], "a.csv.xz") == [("1",)]
    assert read(tmp_path, lzma.compress(b"x\n1\n"), ["x"], "a.csv") == [("1",)]
    assert read(tmp_path, "x\n1\n", ["x"], "unpacked.csv.gz") == [("1",)]
    with pytest.raises(UsageError, match="cut off"):
        read(tmp_path, lzma.compress(b"x\n1\n")[:-9], ["x"], "cut.csv.xz")


@pytest.mark.parametrize("plain_rows", [0, 50_000])
@pytest.mark.parametrize(
    "words", ["Zürich", "São Paulo;Málaga", "£1,234.50;£20.00", "12,50 €", "1\xa0234,5", "women\u2019s", "Côte d'Azur"]
)
def test_windows_text_needs_no_option(tmp_path, words, plain_rows):
    cells = ["north"] * plain_rows + words.split(";")
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([("id", "region"), *((f"c{n}", cell) for n, cell in enumerate(cells))])
    assert read(tmp_path, text.getvalue().encode("cp1252"), ["region"]) == [(cell,) for cell in cells]


def test_utf_8_with_a_stray_byte_does_not_pass_for_windows_text(tmp_path):
    content = "id,region\n1,Zürich\n2,São Paulo\n".encode() + "3,Genève\n".encode("cp1252")
    with pytest.raises(UsageError, match="--encoding"):
        read(tmp_path, content, ["region"])
