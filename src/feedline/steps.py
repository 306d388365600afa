"""The module paths that release 0.1.0 put into pickles of encoders and tree models.

Only `pickle` imports this, on its way to one of those modules. It adds no name to the API.
"""

import sys

from feedline import tabular
from feedline.tabular import categories, conversion, encoder, scale

sys.modules |= {
    f"{__name__}.tabular": tabular,
    f"{__name__}.tabular.categories": categories,
    f"{__name__}.tabular.encoder": encoder,
    f"{__name__}.tabular.scale": scale,
    f"{__name__}.tabular.values": conversion,
}
