from .images import read_image as read_image
from .sources import Manifest as Manifest
from .sources import list_images as list_images
