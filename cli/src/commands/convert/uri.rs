//! Converts a KServe model URI to a source, and finds the cases in which modelcache would download
//! something else than KServe does. It describes kserve-storage 0.21, and does no I/O.

use modelcache_manifest::{Source, is_archive_name};

pub struct ConvertedUri {
    pub source: String,
    pub unpack: bool,
    pub note: Option<String>,
}

/// A way in which KServe treats a URI differently from modelcache.
enum Difference {
    /// KServe unpacks the archive. modelcache does the same only if `unpack` is set.
    Unpacks,
    /// No setting removes the difference, so this note explains it to the user.
    Other(&'static str),
}

const UNPACK_NOTE: &str =
    "unpack is set, since KServe unpacks this archive; a lookup by its source needs unpack too";

pub fn convert(uri: &str) -> ConvertedUri {
    let source = with_plain_oci_scheme(uri);
    let mut unpack = false;
    let note = match source.parse::<Source>() {
        Ok(parsed) => match find_difference(uri, &parsed) {
            Some(Difference::Unpacks) => {
                unpack = true;
                Some(UNPACK_NOTE.to_owned())
            }
            Some(Difference::Other(note)) => Some(note.to_owned()),
            None => None,
        },
        Err(error) => Some(format!(
            "its source must be corrected, or needs a CacheWriter: {error}"
        )),
    };
    ConvertedUri {
        source,
        unpack,
        note,
    }
}

/// Replaces KServe's variants of `oci://`. They say only how KServe gets the image to the pod.
fn with_plain_oci_scheme(uri: &str) -> String {
    for scheme in ["oci+native://", "oci+fetch://"] {
        if let Some(image) = uri.strip_prefix(scheme) {
            return format!("oci://{image}");
        }
    }
    uri.to_owned()
}

fn find_difference(uri: &str, source: &Source) -> Option<Difference> {
    let is_url = uri.starts_with("http");
    match source {
        Source::Hub(_) if is_url => Some(Difference::Other(
            "we read it from the Hub's API, with paths as in the repository, where KServe clones \
             or fetches the URL",
        )),
        Source::Bucket(_) if !is_url && uri.contains(['?', '#']) => Some(Difference::Other(
            "KServe may end the key at its ? or #, and we read the whole of it; remove the rest if \
             it is no part of the key",
        )),
        Source::Bucket(bucket) if is_archive_name(bucket.key()) => Some(Difference::Unpacks),
        Source::Http(url) => {
            let host = url.host_str().unwrap_or_default();
            find_url_difference(host, url.path(), url.query())
        }
        Source::Volume(_) => Some(Difference::Other(
            "a Job copies the claim's files once, where KServe mounts it; the claim must be in \
             the model's namespace, or for a ClusterCachedModel in modelcache's, and the model's \
             status gives the command that allows the Job",
        )),
        Source::Hub(_)
        | Source::Bucket(_)
        | Source::Image(_)
        | Source::Foreign(_)
        | Source::Push(_) => None,
    }
}

fn find_url_difference(host: &str, path: &str, query: Option<&str>) -> Option<Difference> {
    let file_name = path.rsplit('/').next().unwrap_or_default();
    if is_azure_host(host, "file") {
        return Some(Difference::Other(
            "KServe reads a folder of Azure Files, which we do not; copy it to a container, or use \
             a CacheWriter",
        ));
    }
    if is_archive_name(file_name) {
        return Some(Difference::Unpacks);
    }
    if is_azure_host(host, "blob") {
        return Some(Difference::Other(
            "KServe reads a folder here, and we one file; for a folder write az://CONTAINER/PATH, \
             with AZURE_STORAGE_ENDPOINT and any SAS in a Secret",
        ));
    }
    if path.ends_with(".git") || path.contains(".git/") {
        return Some(Difference::Other(
            "KServe clones this repository, and we would fetch one file; use a CacheWriter",
        ));
    }
    if file_name.ends_with(".gz") {
        return Some(Difference::Other(
            "KServe decompresses this file, and we deliver it as it is; store it plain",
        ));
    }

    let has_extension = file_name.contains('.');
    if !has_extension && query.is_some_and(is_archive_name) {
        return Some(Difference::Unpacks);
    }
    if !has_extension {
        return Some(Difference::Other(
            "we name the file as the server does, if it does, where KServe takes the name from the \
             URL",
        ));
    }
    if file_name.contains('%') {
        return Some(Difference::Other(
            "we decode the escapes in the file's name, and KServe does not",
        ));
    }
    None
}

/// Whether `host` is an endpoint of this Azure Storage service, such as `blob`.
fn is_azure_host(host: &str, service: &str) -> bool {
    ["core.windows.net", "storage.azure.net"]
        .iter()
        .any(|domain| host.ends_with(&format!(".{service}.{domain}")))
}
