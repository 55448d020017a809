import asyncio
import base64
import os
import socket
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.image_files import data_url, image_site, noise, saved
from vllm_rocm import EngineArgs
from vllm_rocm.media import downloads, sources
from vllm_rocm.media.pictures import picture_of
from vllm_rocm.media.sources import ImageSources

PNG = saved(noise())
PICTURE = picture_of(PNG)
LOOPBACK = {"allowed_media_domains": ["127.0.0.1"]}


def load(*urls, **options):
    return asyncio.run(ImageSources(EngineArgs("model", **options)).pictures(list(urls)))


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The addresses of each name, all on loopback. Nothing is really looked up."""
    known = {"photos.test": ["127.0.0.1"], "inner.test": ["127.0.0.2"], "0x7f.1": ["127.0.0.1"]}

    def look_up(host, port, *_):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def site():
    with image_site() as running:
        yield running


@pytest.fixture
def public_site(site, monkeypatch):
    monkeypatch.setattr(downloads, "is_public", "127.0.0.1".__eq__)
    return site


@given(
    st.binary(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
)
def test_base64_is_read_as_people_write_it(data, encode):
    text = encode(data).decode()
    for each in (text, text.rstrip("="), quote(text)):
        assert sources._data_in(f"DATA:image/jpg;charset=utf-8;BASE64,{each}") == data


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (data_url(PNG)[:999] + "!", "other than base64"),
        (data_url(PNG)[:1002], "cut short"),
        ("data:image/svg+xml,<svg/>", "must begin like"),
        (data_url(PNG).partition(",")[2], "must begin with data:"),
        ("cat.png", "must begin with data:"),
        ("ftp://photos.test/a", "must begin with data:"),
        ("file:///a.png", "only with allowed_local_media_path"),
        *((url, "not a valid") for url in ("http://", "http:a", "http://[", "http://a.test:x/")),
        ("https://user:secret@unknown.test/a?secret", "fetched from 'unknown.test'"),
    ],
    ids=lambda each: each[:24],
)
def test_a_bad_url_is_refused_in_few_words(url, words):
    with pytest.raises(ValueError, match=words) as caught:
        load(url)
    assert len(str(caught.value)) < 120
    assert "secret" not in str(caught.value)


def test_an_error_says_which_image_it_is_about():
    with pytest.raises(ValueError, match=r"^Image 1: "):
        load(data_url(PNG), data_url(b"text"))


def test_files_are_read_only_inside_the_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "photos").mkdir()
    (beside := tmp_path / "photos2").mkdir()
    (tmp_path / "alias").symlink_to(folder)
    for each in (folder, beside):
        (each / "a é.png").write_bytes(PNG)
    (folder / "in.png").symlink_to(folder / "a é.png")
    (folder / "out").symlink_to(beside)
    os.mkfifo(folder / "fifo")
    allowed = {"allowed_local_media_path": str(tmp_path / "alias")}
    good = [(folder / "a é.png").as_uri(), f"file:{folder}/in.png"]
    good.append(f"file://localhost{tmp_path}/alias/a é.png")
    assert load(*good, **allowed) == [PICTURE] * 3
    outside = ("../photos2/a é.png", "%2e%2e/photos2/a é.png", "out/a é.png", "../missing")
    refusals = {"fifo": "not a regular", "": "directory", "missing": "No such", "%00": "null"}
    for name, words in (refusals | dict.fromkeys(outside, "not inside")).items():
        with pytest.raises(ValueError, match=words):
            load(f"file://{folder}/{name}", **allowed)
    monkeypatch.setattr(sources, "MAX_BYTES_IN_ALL", 2 * len(PNG))
    with pytest.raises(ValueError, match="Image 2: A request's files"):
        load(*good, **allowed)
    with pytest.raises(ValueError, match="not a folder"):
        load(allowed_local_media_path=str(tmp_path / "missing"))


def test_which_addresses_are_public():
    """A pure function: nothing connects to them."""
    inner = """0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.0.1 192.0.0.100
    224.0.0.1 255.255.255.255 127.1 2130706433 :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 fe80::1%lo
    fd00::1 fec0::1 ff0e::1 64:ff9b::7f00:1 2002:7f00:1:: 2001::1"""
    assert [*filter(downloads.is_public, inner.split())] == []
    assert all(map(downloads.is_public, ["11.0.0.1", "2a00::1", "64:ff9b::b00:1"]))


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "photos.test", "127.1", "2130706433", "0x7f.1", "[::1]", "[::ffff:127.0.0.1]"],
)
def test_an_inner_address_is_not_asked(site, host):
    with pytest.raises(ValueError, match="no public address"):
        load(f"http://{host}:{site.port}/a")
    assert site.asked == []


def test_a_public_site_is_asked_once_and_directly(public_site, names, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", public_site.url)
    names["photos.test"].insert(0, "127.0.0.2")
    url = f"http://photos.test:{public_site.port}/a?signature=%2F%7e"
    assert load(url, PNG, url) == [PICTURE] * 3
    ((path, headers),) = public_site.asked
    assert path == "/a?signature=%2F%7e"
    assert "Authorization" not in headers


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/to?http://inner.test/a", "'inner.test' has no public address"),
        ("/to?/to?//127.0.0.2/a", "'127.0.0.2' has no public address"),
        ("/to?file:///a.png", "not a valid http"),
        ("/loop", "more than 5 redirects"),
        ("/missing", "status 404"),
        ("/endless", "32 MiB"),
    ],
)
def test_a_site_cannot_lead_further_than_a_request(public_site, path, words):
    with pytest.raises(ValueError, match=words):
        load(public_site.url + path)


def test_with_allowed_domains_only_those_are_asked(site):
    allowed, url = {"allowed_media_domains": ["Photos.test"]}, f"http://photos.test:{site.port}"
    assert load(f"{url}/to?/a", f"{url.upper()}/é b", **allowed) == [PICTURE] * 2
    for other in (site.url, f"{url}/to?{site.url}", f"http://photos.test@127.0.0.1:{site.port}"):
        with pytest.raises(ValueError, match=r"'127\.0\.0\.1' is not among"):
            load(other, **allowed)


def test_the_urls_of_a_request_share_their_time_and_bytes(site, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_BYTES_IN_ALL", 2 * len(PNG))
    with pytest.raises(ValueError, match="in all"):
        load(*(f"{site.url}/{name}" for name in "abc"), **LOOPBACK)
    monkeypatch.setattr(downloads, "MAX_SECONDS", 0.1)
    with pytest.raises(ValueError, match="did not arrive"):
        load(f"{site.url}/stalls", **LOOPBACK)
