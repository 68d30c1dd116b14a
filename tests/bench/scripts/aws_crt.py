"""Downloads a folder of a bucket with the AWS CRT. Usage: GBPS PART_MIB s3://BUCKET/FOLDER"""

import os
import sys
from urllib.parse import urlsplit
from urllib.request import urlopen
from xml.etree import ElementTree

from awscrt.auth import AwsCredentialsProvider
from awscrt.http import HttpHeaders, HttpRequest
from awscrt.s3 import S3Client, S3RequestTlsMode, S3RequestType

endpoint = os.environ["S3_ENDPOINT_URL"]
source = urlsplit(sys.argv[3])
client = S3Client(
    region="us-east-1",
    tls_mode=S3RequestTlsMode.DISABLED,
    credential_provider=AwsCredentialsProvider.new_static("bench", "bench"),
    throughput_target_gbps=float(sys.argv[1]),
    part_size=int(sys.argv[2]) << 20,
    memory_limit=6 << 30,
)

listing = urlopen(f"{endpoint}/{source.netloc}?list-type=2&prefix={source.path[1:]}/")
requests = []
for key in ElementTree.parse(listing).findall(".//{*}Key"):
    headers = HttpHeaders([("Host", urlsplit(endpoint).netloc)])
    request = client.make_request(
        type=S3RequestType.GET_OBJECT,
        request=HttpRequest("GET", f"/{source.netloc}/{key.text}", headers),
        recv_filepath=os.path.basename(key.text),
    )
    requests.append(request)
for request in requests:
    request.finished_future.result()
