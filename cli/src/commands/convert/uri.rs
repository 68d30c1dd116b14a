//! Where we would read a URI differently from KServe's downloader, as of kserve-storage 0.21. No I/O.

use modelcache_manifest::{Source, is_archive_name};

pub struct Reading {
    pub source: String,
    pub unpack: bool,
    pub note: Option<String>,
}

const UNPACKS: &str =
    "unpack is set, since KServe unpacks this archive; a lookup by its source needs unpack too";

pub fn read(uri: &str) -> Reading {
    // These say how KServe gets the image to the pod.
    let image = ["oci+native://", "oci+fetch://"]
        .iter()
        .find_map(|scheme| uri.strip_prefix(scheme));
    let source = image.map_or_else(|| uri.to_owned(), |image| format!("oci://{image}"));
    let note = match source.parse() {
        Ok(ours) => difference(uri, &ours).map(String::from),
        Err(error) => Some(format!(
            "its source needs mending, or a CacheWriter: {error}"
        )),
    };
    Reading {
        source,
        unpack: note.as_deref() == Some(UNPACKS),
        note,
    }
}

fn difference(uri: &str, ours: &Source) -> Option<&'static str> {
    let is_url = uri.starts_with("http");
    match ours {
        Source::Hub(_) if is_url => Some(
            "we read it from the Hub's API, with paths as in the repository, where KServe clones or fetches the URL",
        ),
        Source::Bucket(_) if !is_url && uri.contains(['?', '#']) => Some(
            "KServe may end the key at its ? or #, and we read the whole of it; remove the rest if it is no part of the key",
        ),
        Source::Bucket(source) => is_archive_name(source.key()).then_some(UNPACKS),
        Source::Http(url) => of_url(url.host_str().unwrap_or_default(), url.path(), url.query()),
        Source::Hub(_) | Source::Image(_) | Source::Foreign(_) => None,
    }
}

fn of_url(host: &str, path: &str, query: Option<&str>) -> Option<&'static str> {
    let is_azures = |service: &str| {
        ["core.windows.net", "storage.azure.net"]
            .iter()
            .any(|it| host.ends_with(&format!(".{service}.{it}")))
    };
    let name = path.rsplit('/').next().unwrap_or_default();
    Some(match name.rsplit_once('.') {
        _ if is_azures("file") => {
            "KServe reads a folder of Azure Files, which we do not; copy it to a container, or use a CacheWriter"
        }
        _ if is_archive_name(name) => UNPACKS,
        _ if is_azures("blob") => {
            "KServe reads a folder here, and we one file; for a folder write az://CONTAINER/PATH, with \
             AZURE_STORAGE_ENDPOINT and any SAS in a Secret"
        }
        _ if path.ends_with(".git") || path.contains(".git/") => {
            "KServe clones this repository, and we would fetch one file; use a CacheWriter"
        }
        Some((_, "gz")) => {
            "KServe decompresses this file, and we deliver it as it is; store it plain"
        }
        None if query.is_some_and(is_archive_name) => UNPACKS,
        None => {
            "we name the file as the server does, if it does, where KServe takes the name from the URL"
        }
        Some(_) if name.contains('%') => {
            "we decode the escapes in the file's name, and KServe does not"
        }
        Some(_) => return None,
    })
}
