"""Downloads URLs with hf_transfer. Usage: CONNECTIONS CHUNK_MIB FILES_AT_ONCE URL...

Each download link comes from a HEAD request, as in huggingface_hub. The link from hf_transfer's
own first request would be valid for that range alone.
"""

import sys
from http.client import HTTPConnection
from multiprocessing import Pool
from urllib.parse import urljoin, urlsplit

import hf_transfer

CONNECTIONS, CHUNK_MIB, FILES_AT_ONCE = map(int, sys.argv[1:4])


def download(url):
    parts = urlsplit(url)
    origin = HTTPConnection(parts.netloc)
    origin.request("HEAD", parts.path)
    link = urljoin(url, origin.getresponse().getheader("Location"))
    hf_transfer.download(link, url.split("/")[-1], CONNECTIONS, CHUNK_MIB << 20, 3, 5)


if __name__ == "__main__":
    if FILES_AT_ONCE == 1:
        for file_url in sys.argv[4:]:
            download(file_url)
    else:
        # hf_transfer holds Python's lock while it runs, so threads would take turns.
        with Pool(FILES_AT_ONCE) as pool:
            pool.map(download, sys.argv[4:], chunksize=1)
