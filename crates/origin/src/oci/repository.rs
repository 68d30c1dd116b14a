//! Fetches manifests and blobs from the repositories of a registry.

use std::{
    collections::HashMap,
    fmt::Display,
    sync::{Arc, Mutex},
};

use modelcache_manifest::{
    Check, Digest, Error, ImageSource, PinnedFile, Reason, Reference, Result,
    oci::{Descriptor, Manifest},
};
use reqwest::header::{ACCEPT, HeaderValue};
use url::Url;

use super::{login::Login, refusal::refusal};
use crate::{
    Credentials, FileSource,
    credentials::names::OCI_PLAIN_HTTP,
    failure::misbehaved,
    file::HttpFile,
    headers,
    http::{Call, Expected, Fetched, Http},
    listing::{Pages, next_page_url},
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.artifact.manifest.v1+json";
const MAX_NESTED_INDEXES: usize = 3;
/// The limit on all pages of one manifest's referrers together.
const MAX_REFERRER_BYTES: usize = 16 << 20;

/// The repositories of one model, each with its own login. There can be several, since an artifact
/// may refer to layers in other repositories.
pub struct Repositories {
    http: Arc<Http>,
    credentials: Credentials,
    logins: Mutex<HashMap<Url, Arc<Login>>>,
}

impl Repositories {
    pub fn new(http: Arc<Http>, credentials: &Credentials) -> Self {
        Self {
            http,
            credentials: credentials.clone(),
            logins: Mutex::default(),
        }
    }

    /// Returns the repository that a source names.
    pub fn of(&self, source: &ImageSource) -> Result<Repository> {
        let url = repository_url(source, &self.credentials)?;
        Ok(self.at(&url))
    }

    /// Returns the repository at `url`. All calls with the same URL share one login.
    pub fn at(&self, url: &Url) -> Repository {
        let mut logins = self.logins.lock().unwrap();
        let login = logins
            .entry(url.clone())
            .or_insert_with(|| Arc::new(Login::new(self.http.clone(), url, &self.credentials)));
        Repository {
            http: self.http.clone(),
            url: url.clone(),
            login: Arc::clone(login),
        }
    }
}

fn repository_url(source: &ImageSource, credentials: &Credentials) -> Result<Url> {
    let registry = if source.registry == "docker.io" {
        "registry-1.docker.io"
    } else {
        &source.registry
    };

    // A registry on this machine uses plain HTTP by default, as it does for Docker and ORAS.
    let host_name = registry.split(':').next().unwrap_or_default();
    let is_local = ["localhost", "127.0.0.1"].contains(&host_name);
    let is_plain_http = credentials.flag(OCI_PLAIN_HTTP)?.unwrap_or(is_local);
    let scheme = if is_plain_http { "http" } else { "https" };

    Url::parse(&format!("{scheme}://{registry}/v2/{}", source.repository))
        .map_err(|_| Error::invalid("the registry's name is malformed"))
}

pub struct Repository {
    http: Arc<Http>,
    /// The repository's URL in the registry's API. It ends in `/v2/<repository>`.
    pub url: Url,
    login: Arc<Login>,
}

impl Repository {
    /// `kind` is `blobs`, `manifests` or `referrers`.
    fn call(&self, kind: &str, reference: &impl Display) -> Call {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{kind}/{reference}", self.url.path()));
        Call::get(url).signed_by(self.login.clone())
    }

    pub fn blob_call(&self, digest: Digest) -> Call {
        self.call("blobs", &Reference::Digest(digest))
    }

    /// Reads a manifest's config into memory, and verifies it.
    pub async fn config_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let call = self.blob_call(digest);
        let content = self
            .http
            .fetch(&call, Expected::Page, refusal)
            .await?
            .content;
        check_digest("config", digest, &content)?;
        Ok(content)
    }

    /// Reads the first `bytes` of a blob. They cannot be verified, so use them only to decide how
    /// to read the blob.
    pub async fn start_of_blob(&self, digest: Digest, bytes: u64) -> Result<Vec<u8>> {
        let call = self.blob_call(digest).range(&(0..bytes));
        let fetched = self.http.fetch_start(&call, refusal, bytes).await?;
        Ok(fetched.content)
    }

    /// Opens a pinned layer.
    pub fn file(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let Check::Sha256(digest) = file.check else {
            return Err(Error::new(Reason::Internal, "a layer has no digest"));
        };
        let source = HttpFile::new(&self.http, self.blob_call(digest), file, refusal);
        Ok(Arc::new(source))
    }

    /// Fetches a manifest, following any indexes that lead to it. The returned digest belongs to
    /// the document that `reference` names, which may be an index.
    pub async fn manifest(&self, reference: &Reference) -> Result<(Digest, Manifest)> {
        let (documents, manifest) = self.follow_indexes(reference).await?;
        Ok((Digest::of(&documents[0]), manifest))
    }

    /// Like [`Self::manifest`], but returns the text of each index and of the manifest.
    pub async fn documents(&self, digest: Digest) -> Result<(Vec<String>, Manifest)> {
        let (documents, manifest) = self.follow_indexes(&Reference::Digest(digest)).await?;
        let text = |content: &Vec<u8>| String::from_utf8_lossy(content).into_owned();
        Ok((documents.iter().map(text).collect(), manifest))
    }

    async fn follow_indexes(&self, reference: &Reference) -> Result<(Vec<Vec<u8>>, Manifest)> {
        let mut documents = Vec::new();
        let mut reference = reference.clone();
        while documents.len() <= MAX_NESTED_INDEXES {
            let call = self.document_call("manifests", &reference);
            let content = self.fetch_document(&call).await?.content;
            if let Reference::Digest(expected) = reference {
                check_digest("manifest", expected, &content)?;
            }
            let manifest = self.parse(&content)?;
            documents.push(content);
            match manifest.choose_from_index()? {
                Some(entry) => reference = Reference::Digest(entry),
                None => return Ok((documents, manifest)),
            }
        }
        let what = "gives indexes that only lead to further indexes";
        Err(misbehaved(&self.url, what))
    }

    /// Lists the manifests that refer to one. A registry without the API for that has them in an
    /// index whose tag is made from the digest.
    pub async fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let by_api = self.document_call("referrers", &Reference::Digest(subject));
        let by_tag = self.document_call("manifests", &format!("sha256-{subject}"));
        for call in [by_api, by_tag] {
            match self.fetch_document(&call).await {
                Ok(page) => return self.referrers_from(call, page).await,
                Err(error) if error.reason.is_transient() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(Vec::new())
    }

    /// Lists the referrers on `page`, which `call` has fetched, and on all later pages.
    async fn referrers_from(&self, mut call: Call, mut page: Fetched) -> Result<Vec<Descriptor>> {
        let mut referrers = Vec::new();
        let mut pages = Pages::default();
        let mut bytes = 0;
        loop {
            referrers.extend(self.parse(&page.content)?.manifests);
            bytes += page.content.len();
            let Some(link) = headers::next_page(&page.headers) else {
                return Ok(referrers);
            };
            let Some(url) = next_page_url(&self.url, &call.url, link) else {
                let what = "continues its list of referrers at a link that names no page";
                return Err(misbehaved(&self.url, what));
            };
            if bytes > MAX_REFERRER_BYTES || !pages.follow(url.as_str()) {
                let what = "gives a list of referrers that never ends, or has more than 16 MiB";
                return Err(misbehaved(&self.url, what));
            }
            call.url = url;
            page = self.fetch_document(&call).await?;
        }
    }

    pub async fn has_older_cosign_signature(&self, subject: Digest) -> Result<bool> {
        let call = self.document_call("manifests", &format!("sha256-{subject}.sig"));
        match self.fetch_document(&call).await {
            Err(error) if error.reason.is_transient() => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    fn document_call(&self, kind: &str, reference: &impl Display) -> Call {
        let mut call = self.call(kind, reference);
        call.headers
            .insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
        call
    }

    async fn fetch_document(&self, call: &Call) -> Result<Fetched> {
        self.http.fetch(call, Expected::Page, refusal).await
    }

    fn parse(&self, content: &[u8]) -> Result<Manifest> {
        serde_json::from_slice(content)
            .map_err(|_| misbehaved(&self.url, "gives no OCI manifest with SHA-256 digests"))
    }
}

fn check_digest(what: &str, expected: Digest, content: &[u8]) -> Result<()> {
    let actual = Digest::of(content);
    if actual == expected {
        return Ok(());
    }

    let remedy = "check the registry, and any proxy between";
    let message =
        format!("the {what} should have sha256:{expected}, but has sha256:{actual}; {remedy}");
    Err(Error::new(Reason::DigestMismatch, message))
}
