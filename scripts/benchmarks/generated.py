"""Image files of the sizes and formats that real data sets have."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.uid import ComputedRadiographyImageStorage

from hma_monai.data.phantoms import write_phantoms

SOURCES = {  # modality, width and height, extension
    "jpeg": ("chest_xray", (390, 320), "jpg"),  # CheXpert-small
    "png": ("chest_xray", (1024, 1024), "png"),  # NIH
    "fundus": ("fundus", (3888, 2592), "jpg"),  # EyePACS
}


def write_images(folder: Path, source: str, images: int) -> Path:
    """Phantoms with sensor-like noise, at the size and in the format of a real data set."""
    modality, size, extension = SOURCES[source]
    originals = sorted(write_phantoms(folder / "phantoms", modality, images=8, size=256).glob("images/*"))
    (folder / source).mkdir()
    for index in range(images):
        path = folder / source / f"{index}.{extension}"
        if index >= len(originals):
            path.write_bytes((folder / source / f"{index % len(originals)}.{extension}").read_bytes())
            continue
        pixels = np.asarray(Image.open(originals[index]).resize(size, Image.Resampling.BICUBIC))
        noisy = pixels + np.random.default_rng(index).integers(-3, 4, pixels.shape, dtype=np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return folder / source


def write_film(path: Path, pixels: np.ndarray, photometric: str = "MONOCHROME2", **tags: object) -> None:
    """A 12-bit DICOM radiograph."""
    film: Any = Dataset()
    film.update({"SOPClassUID": ComputedRadiographyImageStorage, "Modality": "CR"} | tags)
    film.set_pixel_data(pixels.astype(np.uint16, copy=False), photometric, 12)
    path.parent.mkdir(parents=True, exist_ok=True)
    film.save_as(path, enforce_file_format=True)


def write_export_film(folder: Path, number: int, pixels: np.ndarray, **tags: object) -> None:
    """One file of a PACS export with two films to a study, and two studies to a patient."""
    patient, study = number // 4, number // 2
    ids = {"PatientID": f"P{patient}", "AccessionNumber": f"A{study}", "StudyInstanceUID": f"2.25.{study}"}
    write_film(
        folder / f"P{patient}" / f"ST{study}" / "SE1" / f"IM{number % 2:06}", pixels, "MONOCHROME2", **ids | tags
    )
