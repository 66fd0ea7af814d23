import msgspec
import pytest

from registry import CacheMarker, Document, Image, InvalidRequestError
from registry.core.prompts import read_messages

PDF = "data:application/pdf;base64,QUJD"


def content(*parts, **more):
    return read_messages([{"role": "user", "content": list(parts), **more}])[0].content


def file(**fields):
    return {"type": "file", "file": fields}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("part", "read"),
    [
        (file(file_data=PDF, filename="a.pdf"), Document("QUJD", "application/pdf", "a.pdf")),
        (file(file_data="QUJD"), Document("QUJD", "application/pdf")),
        (file(file_data="QUJD", filename="a.csv"), Document("QUJD", "text/csv", "a.csv")),
        (file(file_data="data:text/plain;charset=utf-8;base64,QUJD"), Document("QUJD", "text/plain")),
        (file(file_data="data:image/png;base64,QUJD"), Image("QUJD", "image/png")),
        (image(PDF), Document("QUJD", "application/pdf")),
        (image("data:image/JPG;base64,QUJD"), Image("QUJD", "image/jpeg")),
        (Image.from_bytes(b"ABC", "image/jpg"), Image("QUJD", "image/jpeg")),
    ],
)
def test_files_and_images_are_read_as_clients_write_them(part, read):
    assert content(part) == (read,)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (file(file_id="file-1"), "file_data"),
        (file(file_data="https://example.com/a.pdf"), "base64"),
        (file(file_data="data:application/zip;base64,QUJD"), "application/zip"),
        ({"type": "image", "source": {"data": "QUJD"}}, "image_url"),
        ({"type": "text", "text": "a", "cache_control": "yes"}, "cache_control"),
    ],
)
def test_a_part_that_cannot_be_sent_is_refused_by_name(part, named):
    with pytest.raises(InvalidRequestError, match=rf"messages\[0\].*{named}"):
        content(part)


def test_a_subclass_of_str_is_text():
    class Markup(str):
        pass

    for prompt in (Markup("hi"), [{"role": "user", "content": [Markup("hi")]}]):
        assert b'"hi"' in msgspec.json.encode(read_messages(prompt))


def test_cache_control_marks_its_place_on_a_part_or_a_message():
    hour = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    marked = {"cache_control": {"type": "ephemeral"}}
    assert content(hour, "b", **marked) == ("a", CacheMarker("1h"), "b", CacheMarker())
    assert read_messages([{"role": "system", "content": "a", **marked}])[0].content == ("a", CacheMarker())


@pytest.mark.parametrize("written", ['{"dose": 12', "[1]", "null", pytest.param("[" * 100_000, id="deep")])
def test_a_past_call_with_broken_arguments_keeps_their_text_and_is_never_repaired(written):
    call = {"id": "c1", "function": {"name": "dose", "arguments": written}}
    (turn,) = read_messages([{"role": "assistant", "tool_calls": [call]}])
    assert turn.tool_calls[0].arguments == {"INVALID_JSON": written}
