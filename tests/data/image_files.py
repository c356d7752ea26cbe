"""Writers of small DICOM, TIFF and HEIC files."""

import base64
import struct

import numpy as np
import pydicom

# Four quadrants of 16 by 16 pixels: red and green above blue and white.
HEIC_CONTENT = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAX1tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABoQABAAAAAAAAAREAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA/WlwcnAAAADdaXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEA"
    "GEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAA"
    "AwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xhcAAAACAAAAAB"
    "AAAAIAAAAAH////gAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAABhpcG1hAAAAAAAAAAEAAQWBAgMFhAAAARlt"
    "ZGF0AAABDSgBrwY4Wve239jjf//28x6H9bH5S/frq0f/2Rz//6NlB18+2vjG/Ch2//aH27VX/Bbx//dXCscQJaT9bHgr"
    "97MtIZf4Xw4shk1bEEMQvEgTbjP3LjXrv/SBtojvUUbHbiWLSpG/TV7ZynbhUeYMJAAAKYnZgh5obeaght9F6IoWjTgA"
    "ATbuaBvWJCYunKU38FffuUWNdJxdJoul0ufCsV14nFZtKpf0SZU/MPljmrETezfjgYo/XPd2JYtKkb9NXtnKduB1YVIA"
    "AFZ6To4kW6drXSrAW6U9bFPUAAk7E+QGwd+IlXNOD4kCPeZxYHcSf/cBLgBZFD/p8woI0E5BFNme9OawgwEhwjKkxkRO"
)


def write_dicom(path, values, bit_depth=16, photometric="MONOCHROME2", codec=None, **attributes):
    """Writes one frame. `codec` is a transfer syntax and an encoder of unsigned samples."""
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, photometric, bit_depth)
    if codec:
        scan.file_meta.TransferSyntaxUID, encode = codec
        unsigned = values.view(f"u{values.itemsize}") & (2**bit_depth - 1)
        scan.PixelData = pydicom.encaps.encapsulate([bytes(encode(unsigned))])
        scan["PixelData"].VR = "OB"
    scan.update(attributes)
    scan.save_as(path, enforce_file_format=True)
    return path


def write_packed_tiff(path, values, bit_depth, byte_order):
    """Writes grayscale samples of any bit depth, which tifffile cannot."""
    height, width = values.shape
    bits = (values.astype(np.int64)[..., None] >> np.arange(bit_depth)[::-1]) & 1
    content = np.packbits(bits.reshape(height, -1).astype(np.uint8), axis=1)
    if byte_order == "<" and bit_depth % 8 == 0:
        content = content.reshape(-1, bit_depth // 8)[:, ::-1]
    tags = {256: width, 257: height, 258: bit_depth, 259: 1, 262: 1, 273: 256, 277: 1}
    tags |= {278: height, 279: content.size, 339: 2 if values.min() < 0 else 1}
    header = struct.pack(f"{byte_order}2sHIH", b"II" if byte_order == "<" else b"MM", 42, 8, 10)
    header += b"".join(struct.pack(f"{byte_order}HHIHH", t, 3, 1, v, 0) for t, v in tags.items())
    path.write_bytes(header.ljust(256, b"\0") + content.tobytes())
    return path
