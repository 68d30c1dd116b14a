//! Addresses and lists the objects of one bucket.

use std::sync::Arc;

use modelcache_manifest::{Bucket, Cloud, Error, RelPath, Request, Result};
use url::Url;

use super::{
    address::{escape, join_url},
    answers::Page,
    azure, gcs,
    refusal::refusal,
    s3,
    session::Session,
};
use crate::{
    Credentials,
    failure::misbehaved,
    http::{Call, Expected, Http},
    listing::{Listing, NAMES_PER_TURN, Pages},
};

/// Returns `None` if the content is not a complete page.
type PageParser = fn(&[u8]) -> Option<Page>;

/// How a cloud lists a bucket.
struct ListApi {
    /// What follows the bucket's URL in the request for the first page.
    query: &'static str,
    token_parameter: &'static str,
    parse_page: PageParser,
}

impl ListApi {
    fn of(cloud: Cloud) -> Self {
        match cloud {
            Cloud::S3 => Self {
                query: "?list-type=2&encoding-type=url",
                token_parameter: "continuation-token",
                parse_page: s3::parse_page,
            },
            Cloud::Gcs => Self {
                query: "/o?maxResults=1000",
                token_parameter: "pageToken",
                parse_page: gcs::parse_page,
            },
            Cloud::Azure => Self {
                query: "?restype=container&comp=list",
                token_parameter: "marker",
                parse_page: azure::parse_page,
            },
        }
    }
}

/// Lists, describes and reads the objects of one bucket.
#[derive(Clone)]
pub struct BucketClient {
    pub(super) http: Arc<Http>,
    pub(super) session: Arc<Session>,
}

impl BucketClient {
    pub fn new(
        http: Arc<Http>,
        bucket: &Bucket,
        url: &Url,
        region: &str,
        credentials: &Credentials,
    ) -> Self {
        Self {
            session: Arc::new(Session::new(http.clone(), bucket, url, region, credentials)),
            http,
        }
    }

    pub(super) fn cloud(&self) -> Cloud {
        self.session.bucket.cloud
    }

    pub(super) fn call(&self, suffix: &str) -> Call {
        let call = Call {
            is_to_bucket: true,
            ..Call::get(join_url(&self.session.url, suffix))
        };
        call.signed_by(self.session.clone())
    }

    pub fn object_call(&self, key: &str) -> Call {
        match self.cloud() {
            Cloud::Gcs => self.call(&format!("/o/{}?alt=media", escape(key))),
            Cloud::S3 | Cloud::Azure => self.call(&format!("/{}", escape(key).replace("%2F", "/"))),
        }
    }

    /// Lists the files below `folder`, which is empty or ends in a slash.
    pub(super) async fn list<'a>(
        &self,
        folder: &str,
        request: &'a Request,
    ) -> Result<Listing<'a, RelPath>> {
        let mut listing = Listing::new(request, &self.http);
        let mut found = Vec::new();
        let mut pages = Pages::default();
        let mut token = None::<String>;
        loop {
            let page = self.fetch_page(folder, token.as_deref()).await?;
            for (key, size) in page.objects {
                let Some(path) = key.strip_prefix(folder) else {
                    return Err(self.bad_listing("strays from the folder"));
                };
                listing.count_entry(path)?;
                found.push((path.to_owned(), size));
            }

            let Some(next) = page.next_token else { break };
            if !pages.follow(&next) {
                return Err(self.bad_listing("never ends"));
            }
            token = Some(next);
        }

        for (number, path) in without_markers(found).enumerate() {
            listing.add(&path, true, || path.parse())?;
            if number % NAMES_PER_TURN == 0 {
                tokio::task::yield_now().await;
            }
        }
        Ok(listing)
    }

    async fn fetch_page(&self, folder: &str, token: Option<&str>) -> Result<Page> {
        let api = ListApi::of(self.cloud());
        let mut query = api.query.to_owned();
        if !folder.is_empty() {
            query.push_str(&format!("&prefix={}", escape(folder)));
        }
        if let Some(token) = token {
            query.push_str(&format!("&{}={}", api.token_parameter, escape(token)));
        }

        let content = self
            .http
            .fetch(&self.call(&query), Expected::Page, refusal)
            .await?
            .content;
        (api.parse_page)(&content).ok_or_else(|| self.bad_listing("is cut off or malformed"))
    }

    fn bad_listing(&self, how: &str) -> Error {
        misbehaved(&self.session.url, format!("gives a listing that {how}"))
    }
}

/// Drops the markers, which are the empty objects that tools create to represent a folder. A
/// marker's name ends in a slash or in Hadoop's suffix, or equals the name of a folder.
fn without_markers(mut found: Vec<(String, u64)>) -> impl Iterator<Item = String> {
    found.sort_unstable();
    let is_folder = |path: &str| {
        let folder = format!("{path}/");
        let first = found.partition_point(|(other, _)| *other < folder);
        found
            .get(first)
            .is_some_and(|(other, _)| other.starts_with(&folder))
    };
    let is_marker = |(path, size): &(String, u64)| {
        path.is_empty()
            || path.ends_with('/')
            || (*size == 0 && (path.ends_with("_$folder$") || is_folder(path)))
    };

    let markers: Vec<_> = found.iter().map(is_marker).collect();
    found
        .into_iter()
        .zip(markers)
        .filter_map(|((path, _), is_marker)| (!is_marker).then_some(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_dropped_and_empty_files_kept() {
        let found = [
            ("", 0),
            ("a/", 0),
            ("b", 0),
            ("b/empty", 0),
            ("c_$folder$", 0),
            ("d", 0),
            ("dd/x", 1),
        ];
        let found = found.map(|(path, size)| (path.to_owned(), size));
        assert_eq!(
            without_markers(found.into()).collect::<Vec<_>>(),
            ["b/empty", "d", "dd/x"]
        );
    }

    #[test]
    fn an_incomplete_page_is_rejected() {
        let s3 = "<ListBucketResult><IsTruncated>false</IsTruncated>\
                  <Contents><Key>a</Key><Size>1</Size></Contents></ListBucketResult>";
        let azure = "<EnumerationResults><Blobs><Blob><Name>a</Name>\
                     <Properties><Content-Length>1</Content-Length></Properties>\
                     </Blob></Blobs><NextMarker/></EnumerationResults>";
        let gcs = concat!(
            r#"{"kind": "storage#objects", "#,
            r#""items": [{"name": "a", "size": "1", "generation": "1"}]}"#
        );
        for (complete, parse) in [
            (s3, s3::parse_page as PageParser),
            (azure, azure::parse_page),
            (gcs, gcs::parse_page),
        ] {
            let page = parse(complete.as_bytes()).unwrap();
            assert!(page.objects == [("a".into(), 1)] && page.next_token.is_none());

            for end in 0..complete.len() {
                assert!(parse(&complete.as_bytes()[..end]).is_none(), "{complete}");
            }
            for other in ["<html><body>Log in</body></html>", "{}"] {
                assert!(parse(other.as_bytes()).is_none());
            }
        }
        assert!(s3::parse_page(s3.replace("false", "true").as_bytes()).is_none());
    }
}
