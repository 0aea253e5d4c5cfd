"""`download`, against a server on loopback that stands in for every host."""

import hashlib
import io
import json
import threading
import time
import zipfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image

import neural_encoding as ne
from neural_encoding.data import downloads, transfer
from neural_encoding.data.bold5000 import read_bold5000
from neural_encoding.data.captions import Corpus
from neural_encoding.data.miniatures import miniature_bold5000, miniature_nsd
from neural_encoding.data.nsd import read_nsd

PART = 5000  # like S3, the server has a checksum of parts for files above this size


def etag(content):
    parts = [hashlib.md5(content[start : start + PART]).digest() for start in range(0, len(content), PART)]
    return f"{hashlib.md5(b''.join(parts)).hexdigest()}-{len(parts)}" if len(parts) > 1 else parts[0].hex()


def figshare(url, files):
    """An article's record has ten of its files, and its list of files comes in pages."""
    address, _, query = url.partition("?")
    asked = {"page": 1, "page_size": 10} | {key: int(value) for key, value in parse_qsl(query)}
    page = files[(asked["page"] - 1) * asked["page_size"] :][: asked["page_size"]]
    answers = {downloads.BOLD5000_RELEASE_2: {"files": files[:10]}, f"{downloads.BOLD5000_RELEASE_2}/files": page}
    return json.dumps(answers[address]).encode() if address in answers else None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, name = self.server, self.path.removesuffix("?partNumber=1")
        host.asked.append(name)
        if refusal := host.refuse(self):
            self.send_response(refusal[0])
            for header, value in {"Content-Length": 0, **refusal[1]}.items():
                self.send_header(header, value)
            return self.end_headers()
        if (content := host.files.get(f"https:/{name}") or figshare(f"https:/{name}", host.article)) is None:
            return self.send_error(404)
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        end = PART if name != self.path else int(last or len(content)) + 1
        body = content[int(first) : end]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(content)}")
        self.send_header("ETag", f'"{etag(content)}"')
        self.end_headers()
        if self.command == "GET":
            body = host.tamper(name, int(first), body)
            host.sent[name] = host.sent.get(name, 0) + len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(transfer, "_BLOCK", 16384)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked, server.sent, server.tamper = {}, [], {}, lambda name, first, body: body
    server.article, server.refuse = [], lambda request: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def download(cli, host, tmp_path):
    mirror = f"http://127.0.0.1:{host.server_port}"
    return lambda *words, **checks: cli("download", *words, "--out", tmp_path / "got", "--mirror", mirror, **checks)


def files_in(folder, root=None):
    return {p.relative_to(root or folder).as_posix(): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def assert_same(got, original):
    got.meta["simulated"] = True
    assert got.digest() == original.digest()


@pytest.fixture
def nsd(host, tmp_path):
    planted = miniature_nsd(tmp_path / "nsd", 2, formats=["nifti", "hdf5", "fsaverage"], n_vertices=200, image_size=24)
    host.files |= {f"{downloads.NSD}/{name}": content for name, content in files_in(planted.root).items()}
    return planted


NSD = ["nsd", "--subject", 2, "--rois", "FFA", "--sessions", 3]


def test_nsd_needs_its_terms_and_says_the_size_first(download, host, nsd, tmp_path):
    download(*NSD, fails="--accept-terms")
    assert not host.asked
    said = download(*NSD, "--accept-terms", "--dry-run")
    assert not host.sent and not (tmp_path / "got").exists()
    download(*NSD, "--accept-terms")
    assert f"15 files to fetch, {transfer.in_bytes(sum(map(len, files_in(tmp_path / 'got').values())))}" in said


@pytest.mark.parametrize("space", ["func1pt8mm", "fsaverage"])
def test_nsd_fetches_what_prepare_needs_once(download, host, nsd, tmp_path, space):
    download(*NSD, "--accept-terms", "--space", space)
    assert_same(read_nsd(tmp_path / "got", 2, "FFA"), read_nsd(nsd.root, 2, "FFA", sessions=3, space=space))
    assert not [name for name in host.sent if "floc-words" in name or "session04" in name or "01.hdf5" in name]
    host.sent.clear()
    assert "0 files to fetch" in download(*NSD, "--accept-terms", "--space", space)
    assert not host.sent


def test_a_broken_transfer_resumes(download, host, nsd, tmp_path):
    host.tamper = lambda name, first, body: body[:10] if first > 60_000 else body
    download(*NSD, "--accept-terms", fails="nsd_stimuli.hdf5")
    assert not list((tmp_path / "got").rglob("nsd_stimuli.hdf5"))
    host.tamper, host.sent = lambda name, first, body: body, {}
    download(*NSD, "--accept-terms")
    assert files_in(tmp_path / "got").items() <= files_in(nsd.root).items()
    [(name, sent)] = host.sent.items()
    assert sent <= len(host.files[f"https:/{name}"]) - 60_000


@pytest.mark.parametrize("victim", ["floc-faces.nii.gz", "nsd_stimuli.hdf5"])
def test_a_damaged_file_is_discarded(download, host, nsd, tmp_path, victim):
    host.tamper = lambda name, first, body: body[::-1] if name.endswith(victim) else body
    download(*NSD, "--accept-terms", fails="does not match its checksum")
    assert not list((tmp_path / "got").rglob(f"*{victim}"))


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_a_busy_host_is_asked_again(download, host, nsd, tmp_path, status):
    seen = set()

    def twice_each(request):
        for turn in (1, 2):
            if (key := (request.command, request.path, request.headers["Range"], turn)) not in seen:
                seen.add(key)
                return status, {"Retry-After": "0" if turn == 1 else formatdate(0, usegmt=True)}

    host.refuse = twice_each
    download(*NSD, "--accept-terms")
    assert len(got := files_in(tmp_path / "got")) == 15
    assert got.items() <= files_in(nsd.root).items()


def test_retry_after_is_obeyed_and_patience_ends(download, host, nsd, monkeypatch):
    monkeypatch.setattr(transfer, "_PAUSES", [0, 0])
    times = []
    host.refuse = lambda request: times.append(time.monotonic()) or (503, {"Retry-After": 1} if len(times) == 1 else {})
    download(*NSD, "--accept-terms", fails="Service Unavailable")
    assert times[1] - times[0] > 0.99
    assert len(times) == 6  # three times for the size with HEAD, and three with GET

    host.refuse = lambda request: (429, {"Retry-After": 86400})
    assert "asking again" not in download(*NSD, "--accept-terms", fails="Too Many Requests")


def test_a_missing_file_and_a_users_own_file_stop_it(download, nsd, tmp_path):
    download("nsd", "--subject", 2, "--accept-terms", fails="betas_session05.nii.gz: Not Found")
    (own := tmp_path / "got/nsddata/experiments/nsd/nsd_expdesign.mat").parent.mkdir(parents=True)
    own.write_text("mine")
    download(*NSD, "--accept-terms", fails="delete it")
    assert own.read_text() == "mine"


@pytest.mark.parametrize("release", [1, 2])
def test_bold5000_takes_one_subject_out_of_the_archives(download, host, tmp_path, release):
    for subject in (1, 2):
        root = miniature_bold5000(tmp_path / "bold", subject, image_size=16).root
    release_2 = {
        "BOLD5000_GLMsingle_ROI_betas.zip": zipped(files_in(root / "BOLD5000_GLMsingle_ROI_betas", root)),
        "CSI2_imgnames.txt": (root / "CSI2_imgnames.txt").read_bytes(),
    }
    listing = [
        {
            "name": name,
            "download_url": f"https://figshare.invalid/{name}",
            "computed_md5": hashlib.md5(content).hexdigest(),
        }
        for name, content in release_2.items()
    ]
    host.files |= {entry["download_url"]: release_2[entry["name"]] for entry in listing}
    others = [{"name": f"session{number}.nii.gz"} for number in range(230)]
    host.article = [*others[:120], listing[0], *others[120:], listing[1]]
    host.files[downloads.BOLD5000_RELEASE_1] = zipped(files_in(root / "ROIs", root))
    host.files[downloads.BOLD5000_STIMULI] = zipped(files_in(root / "BOLD5000_Stimuli", root))

    download("bold5000", "--subject", 2, "--rois", "LL,LH", "--release", release)
    assert_same(read_bold5000(tmp_path / "got", 2, "LL,LH"), read_bold5000(root, 2, "LL,LH", release=release))
    assert not [name for name in files_in(tmp_path / "got") if "CSI1" in name or "RHPPA" in name or "Original" in name]


def jpeg(shade):
    Image.new("L", (8, 8), shade).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


def test_coco_annotations_and_captioned_images(download, host, nsd, tmp_path):
    annotations = files_in(nsd.coco)
    unwanted = {"annotations/person_keypoints_val2017.json": b"{}"}
    host.files[f"{downloads.COCO}/annotations/annotations_trainval2017.zip"] = zipped(annotations | unwanted)
    names = [image["file_name"] for image in json.loads(annotations["annotations/captions_val2017.json"])["images"]]
    host.files[f"{downloads.COCO}/zips/val2017.zip"] = zipped({f"val2017/{name}": jpeg(0) for name in names})
    download("coco")
    assert files_in(tmp_path / "got") == annotations
    download("captions", "--images", 7)
    assert len(Corpus.read(tmp_path / "got").images) == 7


def test_v4_becomes_a_folder(download, host, tmp_path):
    responses = np.random.default_rng(0).random((3, 12))
    np.save(encoded := io.BytesIO(), responses)
    images = {f"../201025/image{number:04}.jpg": jpeg(20 * number) for number in range(12, 0, -1)}
    host.files |= {downloads.V4_RESPONSES: encoded.getvalue(), downloads.V4_IMAGES: zipped(images)}

    host.tamper = lambda name, first, body: body.replace(jpeg(100), jpeg(100)[::-1])
    download("v4", fails="Bad CRC-32")
    assert not (tmp_path / "got/images/image0005.jpg").exists()
    host.tamper = lambda name, first, body: body
    download("v4")
    data = ne.load_dataset(tmp_path / "got")
    np.testing.assert_array_equal(data.responses, responses.T.astype(np.float32))
    assert [image[0, 0, 0] for image in data.images] == list(range(20, 241, 20))
    assert list(data.test) == [10, 11] and [path.name for path in tmp_path.iterdir()] == ["got"]
