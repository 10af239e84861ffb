"""One picture, in every form, reads the same."""

import struct
import zlib

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

from hma_monai import InputError, read_image
from hma_monai.data.images import levels
from hma_monai.data.images.reader import read_picture

# Wider than high, and different under every flip and turn.
GREY = np.add.outer(np.linspace(0, 100, 24), np.linspace(0, 155, 32)).round().astype(np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], GREY // 2])
TWELVE_BITS = (GREY / 255 * 4095).round().astype(np.uint16)
MARKED = np.where(GREY == 255, 65535, TWELVE_BITS).astype(np.uint16)
COLOUR_TWELVE_BITS = (COLOUR / 255 * 4095).round().astype(np.uint16)


def pillow(array, mode=None, **options):
    return lambda path: Image.fromarray(array).convert(mode).save(path, **options)


def turned(array, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return pillow(np.rot90(array), exif=exif, **options)


def palette(path):
    picture = Image.fromarray(255 - GREY)
    picture.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    picture.save(path)


def deep_png(array, colour_type):
    """Pillow cannot write 16-bit PNGs of several channels."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", array.shape[1], array.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in array))
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")
    return lambda path: path.write_bytes(content)


def tiff(array, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


def dicom(array, photometric="MONOCHROME2", bits=12, compression=None, stream=None, header=True, **tags):
    def write(path):
        file = pydicom.Dataset()
        file.SOPClassUID = uid.SecondaryCaptureImageStorage
        file.set_pixel_data(np.ascontiguousarray(array), photometric, bits)
        for keyword, value in tags.items():
            if keyword.startswith("PixelPadding"):
                file.add_new(keyword, "SS" if value < 0 else "US", value)
            else:
                setattr(file, keyword, value)
        if stream:
            file.file_meta.TransferSyntaxUID, file.PixelData = compression, encapsulate([bytes(stream)])
        elif compression:
            file.compress(compression, **({"j2k_cr": [1]} if compression == uid.JPEG2000 else {}))
        if not header:
            del file.file_meta
        file.save_as(path, enforce_file_format=header, **({} if header else {"implicit_vr": True}))

    return write


def voi_table(first, bits, entries, data=None):
    """Also a modality table. `data` is the entries as bytes."""
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW" if data else "US", data or list(map(int, entries)))
    return [table]


def jpeg_dicom(array, syntax, bits=12, photometric="MONOCHROME2", change=bytes, **options):
    samples = array.view(f"u{array.itemsize}") & (2**bits - 1)
    if syntax in uid.JPEGLSTransferSyntaxes:
        stream = imagecodecs.jpegls_encode(samples, **options)
    else:
        lossless = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
        stream = imagecodecs.jpeg8_encode(samples, 100, lossless=lossless, bitspersample=bits, **options)
    return dicom(array, photometric, bits, syntax, change(stream))


def nifti(array, *axes):
    """`axes`: where each of the array's axes points, in RAS."""
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(axes or np.eye(3))
    return lambda path: nibabel.save(nibabel.Nifti1Image(np.ascontiguousarray(array), affine), path)


WINDOW = {"WindowCenter": [128, 40], "WindowWidth": [256, 10]}
RAMP, INDEX = np.arange(4096), np.arange(256)
COMPRESSED = {
    "baseline_lossy.dcm": jpeg_dicom(GREY, uid.JPEGBaseline8Bit, 8),
    "extended_lossy.dcm": jpeg_dicom(TWELVE_BITS, uid.JPEGExtended12Bit),
    "lossless.dcm": jpeg_dicom(TWELVE_BITS, uid.JPEGLossless, predictor=6),
    "lossless_16_bits.dcm": jpeg_dicom(GREY * np.uint16(257), uid.JPEGLosslessSV1, 16),
    "lossless_signed.dcm": jpeg_dicom(TWELVE_BITS.astype(np.int16) - 2048, uid.JPEGLosslessSV1),
    "lossless_8_in_16_bits.dcm": dicom(
        GREY.astype(np.uint16),
        bits=8,
        compression=uid.JPEGLosslessSV1,
        stream=imagecodecs.jpeg8_encode(GREY, lossless=True),
    ),
    "ls.dcm": jpeg_dicom(TWELVE_BITS, uid.JPEGLSLossless),
    "ls_lossy.dcm": jpeg_dicom(TWELVE_BITS, uid.JPEGLSNearLossless, level=2),
    "2000.dcm": dicom(
        TWELVE_BITS,
        compression=uid.JPEG2000Lossless,
        stream=imagecodecs.jpeg2k_encode(TWELVE_BITS, 0, codecformat="J2K", bitspersample=12),
    ),
    "rle.dcm": dicom(TWELVE_BITS, compression=uid.RLELossless),
}
GREY_FORMS = {
    "plain.png": pillow(GREY),
    "plain.jpeg": pillow(GREY, quality=100),
    "plain.tif": pillow(GREY, compression="tiff_lzw"),
    "plain.bmp": pillow(GREY),
    "really_png.jpg": pillow(GREY, format="PNG"),
    "alpha.png": pillow(GREY, "LA"),
    "palette.png": palette,
    "turned.jpg": turned(GREY, quality=100),
    "turned.png": turned(GREY),
    "turned.tif": turned(GREY),
    "12_bits.png": pillow(TWELVE_BITS),
    "white_marker.png": pillow(MARKED),
    "damaged_exif.png": pillow(GREY, exif=b"Exif\0\0not a header"),
    "16_bits.png": pillow(GREY * np.uint16(257)),
    "narrow_16_bits.png": pillow(GREY + np.uint16(30_000)),
    "12_bits_alpha.png": deep_png(np.dstack([TWELVE_BITS, np.full_like(TWELVE_BITS, 65535)]), 4),
    "big_endian.tif": tiff(TWELVE_BITS, byteorder=">"),
    "float.tif": tiff(np.float32(GREY / 255)),
    "32_bits.tif": tiff(GREY * np.uint32(0x01010101)),
    "signed.tif": tiff(GREY - np.int16(100)),
    "white_is_zero.tif": tiff(255 - GREY, photometric="miniswhite"),
    "deep_white_is_zero.tif": tiff(4095 - TWELVE_BITS, photometric="miniswhite"),
    "plain.dcm": dicom(TWELVE_BITS),
    "8_bits.dcm": dicom(GREY, bits=8),
    "IM0001": dicom(TWELVE_BITS),
    "dicom.png": dicom(TWELVE_BITS),
    "no_header.dcm": dicom(TWELVE_BITS, header=False),
    "inverted.dcm": dicom(4095 - TWELVE_BITS, "MONOCHROME1"),
    "inverted_twice.dcm": dicom(255 - GREY.astype(np.uint16), "MONOCHROME1", PresentationLUTShape="INVERSE", **WINDOW),
    "rescaled.dcm": dicom(GREY * np.int16(2) - 600, RescaleSlope=0.5, RescaleIntercept=300, **WINDOW),
    "voi_table.dcm": dicom(1255 - GREY.astype(np.uint16), VOILUTSequence=voi_table(1000, 16, range(65535, -1, -257))),
    "8_bit_voi_table.dcm": dicom(TWELVE_BITS, VOILUTSequence=voi_table(0, 8, np.linspace(0, 255, 4096).round())),
    "overstated_voi_table.dcm": dicom(TWELVE_BITS, VOILUTSequence=voi_table(0, 16, range(4096))),
    "empty_tags.dcm": dicom(GREY, bits=8, RescaleSlope=None, RescaleIntercept=None, VOILUTFunction=None, **WINDOW),
    "zero_window.dcm": dicom(TWELVE_BITS, WindowCenter=[0, 0], WindowWidth=[0, 0]),
    "white_marker.dcm": dicom(MARKED, bits=16),
    "window_below.dcm": dicom(TWELVE_BITS // 2 + 1024, **WINDOW),
    "window_above.dcm": dicom(TWELVE_BITS, WindowCenter=30_000, WindowWidth=4096),
    "window_for_8_bits.dcm": dicom(TWELVE_BITS, WindowCenter=128, WindowWidth=256),
    "window_for_16_bits.dcm": dicom(TWELVE_BITS, WindowCenter=32768, WindowWidth=65536),
    "window_under_1.dcm": dicom(TWELVE_BITS, WindowCenter=0.5, WindowWidth=0.5),
    "window_of_2.dcm": dicom(TWELVE_BITS, WindowCenter=2048, WindowWidth=2),
    "second_window.dcm": dicom(GREY + np.uint16(100), WindowCenter=[900, 228], WindowWidth=[9, 256]),
    "exact_window.dcm": dicom(
        GREY,
        bits=8,
        RescaleSlope=0.001,
        RescaleIntercept=0,
        WindowCenter=0.1275,
        WindowWidth=0.255,
        VOILUTFunction="LINEAR_EXACT",
    ),
    "voi_table_misses.dcm": dicom(TWELVE_BITS, VOILUTSequence=voi_table(5000, 8, INDEX)),
    "packed_voi_table.dcm": dicom(255 - GREY, bits=8, VOILUTSequence=voi_table(0, 8, INDEX, bytes(range(255, -1, -1)))),
    "modality_table.dcm": dicom(
        4095 - TWELVE_BITS, ModalityLUTSequence=voi_table(0, 12, RAMP[::-1]), WindowCenter=2048, WindowWidth=4096
    ),
    "large_profile.png": pillow(GREY, icc_profile=bytes(2_000_000)),
    **COMPRESSED,
    "no_place.nii": nifti(GREY.T),
    "only_spacing.nii": nifti(GREY.T, (0.14, 0, 0), (0, 0.14, 0), (0, 0, 1)),
    "axial.nii.gz": nifti(TWELVE_BITS.T[..., None], (-1, 0, 0), (0, -1, 0), (0, 0, 1)),
    "bottom_up.nii": nifti(GREY[::-1].T[..., None], (-0.2, 0, 0), (0, 0.2, 0), (0, 0, 1)),
    "coronal.nii": nifti(GREY[::-1, ::-1].T[:, None], (0.2, 0, 0), (0, 1, 0), (0, 0, 0.2)),
    "rows_first.nii": nifti(np.float32(GREY[..., None]), (0, 0, -1), (-1, 0, 0), (0, 1, 0)),
}
COLOUR_FORMS = {
    "plain.png": pillow(COLOUR),
    "alpha.png": pillow(COLOUR, "RGBA"),
    "turned.jpg": turned(COLOUR, quality=100, subsampling=0),
    "cmyk.tif": pillow(COLOUR, "CMYK"),
    "plain.webp": pillow(COLOUR, lossless=True),
    "12_bits.png": deep_png(COLOUR_TWELVE_BITS, 2),
    "12_bits.tif": tiff(COLOUR_TWELVE_BITS),
    "12_bits_deflated.tif": tiff(COLOUR_TWELVE_BITS, compression="zlib", byteorder=">"),
    "rgb.dcm": dicom(COLOUR, "RGB", 8),
    "ybr.dcm": dicom(np.asarray(Image.fromarray(COLOUR).convert("YCbCr")), "YBR_FULL", 8),
    "ybr_lossy.dcm": jpeg_dicom(COLOUR, uid.JPEGBaseline8Bit, 8, "YBR_FULL", subsampling="444"),
    "rgb_lossy.dcm": jpeg_dicom(COLOUR, uid.JPEGBaseline8Bit, 8, "RGB", colorspace="RGB", outcolorspace="RGB"),
    "lossless.dcm": jpeg_dicom(COLOUR, uid.JPEGLosslessSV1, 8, "RGB"),
    "ls.dcm": jpeg_dicom(COLOUR, uid.JPEGLSLossless, 8, "RGB"),
    "vectors.nii": nifti(COLOUR.transpose(1, 0, 2)[:, :, None, None], (-1, 0, 0), (0, -1, 0), (0, 0, 1)),
    "rgb.nii": nifti(COLOUR.transpose(1, 0, 2).copy().view([(name, "u1") for name in "RGB"])),
}
CASES = [(name, write, GREY[None]) for name, write in GREY_FORMS.items()]
CASES += [(f"colour_{name}", write, COLOUR.transpose(2, 0, 1)) for name, write in COLOUR_FORMS.items()]


@pytest.mark.parametrize(("name", "write", "expected"), CASES, ids=[case[0] for case in CASES])
def test_every_form_gives_the_same_picture(tmp_path, name, write, expected):
    write(tmp_path / name)
    image = read_image(tmp_path / name)
    assert (image.dtype, image.shape) == (np.float32, expected.shape)
    lossy = name.endswith(("turned.jpg", ".jpeg", "ybr.dcm", "lossy.dcm"))
    assert np.abs(image * 255 - expected).max() < (4 if lossy else 0.1)
    np.testing.assert_array_equal(np.atleast_3d(read_picture(tmp_path / name)).transpose(2, 0, 1), np.rint(image * 255))


def test_a_window_clips_and_keeps_every_level_within_it(tmp_path):
    dicom(np.uint16([[0, 1000, 1001, 1500, 2000, 4095]]), WindowCenter=1500.5, WindowWidth=1001)(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm")[0, 0], [0, 0, 0.001, 0.5, 1, 1], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_sigmoid_window(tmp_path):
    values = np.uint16([[0, 3990, 4000, 4010, 4095]])
    dicom(values, WindowCenter=4000, WindowWidth=20, VOILUTFunction="SIGMOID")(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm")[0, 0], [0, 0.1192, 0.5, 0.8808, 1], atol=1e-4)


def test_a_narrow_window_on_a_collimated_film_is_kept(tmp_path):
    dicom(np.pad(TWELVE_BITS, 60), WindowCenter=2048, WindowWidth=401)(tmp_path / "a.dcm")
    expected = ((np.pad(TWELVE_BITS, 60) - 2047.5) / 400 + 0.5).clip(0, 1)
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm")[0], expected, atol=1e-6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("window", [{}, {"WindowCenter": 2048, "WindowWidth": 4096}])
@pytest.mark.parametrize(
    ("dtype", "bits", "padding", "tags"),
    [
        (np.uint16, 14, 16383, dict(PixelPaddingValue=16383)),
        (np.uint16, 12, 16383, dict(PixelPaddingValue=16383)),
        (np.int16, 16, -32768, dict(PixelPaddingValue=-32768)),
        (np.int16, 16, -32768, dict(PixelPaddingValue=32768)),
        (np.int16, 13, -32768, dict(PixelPaddingValue=-32768)),
        (np.uint16, 16, 60_005, dict(PixelPaddingValue=60_010, PixelPaddingRangeLimit=60_000)),
    ],
)
def test_padding_is_black_and_takes_none_of_the_range(tmp_path, photometric, window, dtype, bits, padding, tags):
    picture = 4095 - TWELVE_BITS if photometric == "MONOCHROME1" else TWELVE_BITS
    padded = np.pad(picture.astype(dtype), 40, constant_values=padding)
    dicom(padded, photometric, 16, BitsStored=bits, HighBit=bits - 1, **tags, **window)(tmp_path / "a.dcm")
    assert np.abs(read_image(tmp_path / "a.dcm")[0] * 255 - np.pad(GREY, 40)).max() < 0.1


def test_nothing_but_padding_is_black(tmp_path):
    dicom(np.full((4, 4), 7, np.uint16), "MONOCHROME1", PixelPaddingValue=7)(tmp_path / "a.dcm")
    assert not read_image(tmp_path / "a.dcm").any()


def test_the_shared_ramps(real_data):
    paths = list((real_data.parent / "cases" / "images").glob("*")) or pytest.skip("needs cases/ beside the real data")
    for path in paths:
        assert np.abs(read_image(path) - np.add.outer(range(64), range(64)) / 126).max() < 1 / 255, path


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")  # as the reader does, but pytest resets the filters
@pytest.mark.parametrize("name", COMPRESSED)
def test_damaged_streams_give_a_picture_or_an_error_in_silence(tmp_path, capfd, name):
    COMPRESSED[name](path := tmp_path / name)
    whole, random, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    start = path.read_bytes().index(b"\xe0\x7f\x10\x00") + 32
    for _ in range(25):
        damaged = whole.copy()
        damaged[random.integers(start, [start + 60, len(whole), len(whole)])] = random.integers(0, 256, 3)
        damaged.tofile(path)
        try:
            assert read_image(path).shape == (1, *GREY.shape)
        except InputError:
            refused += 1
    assert refused and capfd.readouterr() == ("", "")


def test_a_rescale_that_changes_nothing_does_not_stretch_a_dim_picture(tmp_path):
    dicom(GREY // 4, bits=8, RescaleSlope=1, RescaleIntercept=0)(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm")[0] * 255, GREY // 4, atol=1e-3)


def test_large_jpegs_decode_at_reduced_scale(tmp_path):
    Image.fromarray(COLOUR).resize((1024, 768)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", at_least=300).shape == (3, 384, 512)
    assert read_image(tmp_path / "a.jpg", at_least=32).shape == (3, 384, 512)
    assert read_image(tmp_path / "a.jpg").shape == (3, 768, 1024)


def cut_short(write):
    def damaged(path):
        write(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10 - 20])

    return damaged


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.png", lambda path: None, "No such file"),
        ("empty.png", lambda path: path.touch(), "empty, damaged"),
        ("page.dcm", lambda path: path.write_text("<html>Please log in</html>"), "no DICOM picture"),
        ("short.jpg", cut_short(pillow(COLOUR, quality=100)), "truncated"),
        ("short.png", cut_short(pillow(COLOUR)), "truncated"),
        ("short.dcm", cut_short(dicom(TWELVE_BITS)), "less than expected"),
        ("short_jpeg.dcm", jpeg_dicom(TWELVE_BITS, uid.JPEGLosslessSV1, change=lambda data: data[:-90]), "cut short"),
        (
            "other_size.dcm",
            dicom(GREY, bits=8, compression=uid.JPEGBaseline8Bit, stream=imagecodecs.jpeg8_encode(GREY[:9])),
            "not of the size",
        ),
        ("short_table.dcm", dicom(GREY, bits=8, VOILUTSequence=voi_table(0, 8, INDEX, bytes(8))), "4 of 256 entries"),
        ("raw.dcm", dicom(TWELVE_BITS, PresentationIntentType="FOR PROCESSING"), "FOR PROCESSING.*FOR PRESENTATION"),
        ("raw_class.dcm", dicom(TWELVE_BITS, SOPClassUID=uid.DigitalXRayImageStorageForProcessing), "FOR PROCESSING"),
        ("volume.nii", nifti(np.stack([GREY] * 2, axis=2)), "volume or series of 2"),
        ("series.dcm", dicom(np.stack([TWELVE_BITS] * 3)), "volume or series of 3"),
        ("stack.tif", tiff(np.stack([GREY] * 2)), "volume or series of 2"),
        ("planes.tif", tiff(np.stack([TWELVE_BITS] * 3), photometric="rgb", planarconfig="separate"), "planes"),
        ("bytes.tif", tiff(GREY.astype(np.int8)), "signed 8-bit"),
        ("swapped.tif", tiff(GREY.astype(np.int16), byteorder=">", compression="zlib"), "big-endian"),
        ("double.tif", tiff(GREY / 255), "up to 32 bits"),
        ("nan.tif", tiff(np.float32([[0, np.nan]])), "NaN"),
    ],
)
def test_unreadable_files_are_explained(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["plain.png", "plain.dcm", "no_place.nii"])
def test_pixel_limit(tmp_path, monkeypatch, name):
    GREY_FORMS[name](tmp_path / name)
    monkeypatch.setattr(levels, "MAX_PIXELS", 700)
    with pytest.raises(InputError, match="32×24 is over the limit of 700 pixels"):
        read_image(tmp_path / name)


def sample(name):
    return get_testdata_file(name, download=False) or pytest.skip("needs pydicom-data")


def test_a_real_monochrome1_film():
    film = read_image(sample("RG1_UNCR.dcm"))[0]
    stored = pydicom.dcmread(sample("RG1_UNCR.dcm"))
    centre, width = float(stored.WindowCenter), float(stored.WindowWidth)
    np.testing.assert_allclose(film, (0.5 - (stored.pixel_array - (centre - 0.5)) / (width - 1)).clip(0, 1), atol=1e-5)
    spine, lung = film[900:1100, 870:970].mean(), film[500:700, 1250:1400].mean()
    assert spine > lung + 0.1
    assert np.abs(read_image(sample("RG1_J2KI.dcm"))[0] - film).mean() < 0.01


def test_real_jpeg_lossless_12_bit_and_palette_dicom():
    lossless = read_image(sample("JPEG-LL.dcm"))
    assert (lossless.shape, lossless.min(), lossless.max()) == ((1, 1024, 256), 0, 1)
    assert np.corrcoef(read_image(sample("JPGExtended.dcm")).ravel(), lossless.ravel())[0, 1] > 0.98
    assert read_image(sample("OT-PAL-8-face.dcm")).shape == (3, 480, 640)


@pytest.mark.parametrize(
    ("name", "twin", "levels"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm", 0),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb.dcm", 0),
        ("SC_rgb_jls_lossy_line.dcm", "SC_rgb.dcm", 2),
        ("SC_rgb_dcmtk_+eb+cr.dcm", "SC_rgb_dcmtk_ebcr_dcmd.dcm", 1),
        ("SC_rgb_dcmtk_+eb+cy+s2.dcm", "SC_rgb_dcmtk_ebcys2_dcmd.dcm", 1),
    ],
)
def test_real_jpeg_dicom_reads_as_its_twin_in_another_syntax(name, twin, levels):
    assert 255 * np.abs(read_image(sample(name)) - read_image(sample(twin))).mean() <= levels


def test_real_files_at_their_original_size(real_data):
    for path in (real_data / "native").iterdir():
        with Image.open(path) as picture:
            expected = np.asarray(picture.convert("RGB"))[::8, ::8].transpose(2, 0, 1) / 255
        assert np.abs(read_image(path)[:, ::8, ::8] - expected).max() < 1e-6


@pytest.mark.parametrize("kind", ["<u2", "<i2", "u1"])
@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"RescaleSlope": -0.5, "RescaleIntercept": 900},
        {"WindowCenter": 100, "WindowWidth": 180},
        {"PixelPaddingValue": 7, "PresentationLUTShape": "INVERSE"},
    ],
)
def test_a_film_in_8_bits_is_its_floats_rounded(kind, tags, tmp_path):
    stored = np.random.default_rng(0).integers(-300 * (kind == "<i2"), 250, (190, 200)).astype(kind)
    file = pydicom.Dataset()
    file.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize)
    file.update({"SOPClassUID": pydicom.uid.ComputedRadiographyImageStorage, **tags})
    file.save_as(tmp_path / "film", enforce_file_format=True)
    floats = read_image(tmp_path / "film")[0]
    np.testing.assert_array_equal(read_picture(tmp_path / "film"), np.rint(255 * floats))
    if not tags and kind == "<i2":
        np.testing.assert_allclose(floats, (stored + 300) / 549, atol=1e-6)
