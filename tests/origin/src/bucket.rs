//! The file server's files as an S3 bucket named `bucket`, for path-style requests.
//!
//! It follows S3's API reference for ListObjectsV2, HeadObject and GetObject. It checks no
//! signature, and a listing has one page. The tests of S3 itself use MinIO. This exists because the
//! benchmark needs a bucket with the test origin's latency and rate limit.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    State,
    server::{Request, Response},
    web,
};

const MODIFIED: &str = "2023-11-14T22:13:20.000Z";

/// Answers a request for `/bucket` or `/bucket/<key>`.
pub fn respond(state: &State, request: &Request) -> Response {
    let key = request.segments[1..].join("/");
    if key.is_empty() {
        let prefix = request.query.get("prefix").map_or("", String::as_str);
        return list(state, prefix);
    }

    let response = web::respond(state, request);
    match state.files.get(&key) {
        Some(file)
            if request.method == "HEAD" && request.headers.contains_key("x-amz-checksum-mode") =>
        {
            let sha256 = hex::decode(file.content.sha256()).unwrap();
            response.with("x-amz-checksum-sha256", BASE64_STANDARD.encode(sha256))
        }
        _ => response,
    }
}

fn list(state: &State, prefix: &str) -> Response {
    let mut files: Vec<_> = state
        .files
        .iter()
        .filter(|(key, _)| key.starts_with(prefix))
        .collect();
    files.sort_by_key(|(key, _)| *key);

    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">\
         <Name>bucket</Name><Prefix>{prefix}</Prefix><KeyCount>{}</KeyCount>\
         <MaxKeys>1000</MaxKeys><IsTruncated>false</IsTruncated>",
        files.len()
    );
    for (key, file) in files {
        xml += &format!(
            "<Contents><Key>{key}</Key><LastModified>{MODIFIED}</LastModified>\
             <ETag>&quot;v{}&quot;</ETag><Size>{}</Size>\
             <StorageClass>STANDARD</StorageClass></Contents>",
            file.version,
            file.content.size()
        );
    }
    xml += "</ListBucketResult>";
    Response::status(200)
        .with("Content-Type", "application/xml")
        .with_text(&xml)
}
