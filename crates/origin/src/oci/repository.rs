//! The calls to one repository of a registry.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use modelcache_manifest::{
    Check, Digest, Error, ImageSource, PinnedFile, Reason, Reference, Result,
};
use reqwest::header::{ACCEPT, HeaderValue};
use url::Url;

use super::{login::Login, manifest::Manifest};
use crate::{
    Credentials, FileSource,
    credentials::names::OCI_PLAIN_HTTP,
    file::HttpFile,
    http::{Call, Http, Reply, host, misbehaved},
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.artifact.manifest.v1+json";
const MAX_NESTED_INDEXES: usize = 3;

/// An artifact may refer to layers in other repositories. Each has a login of its own.
pub struct Repositories {
    http: Arc<Http>,
    credentials: Credentials,
    logins: Mutex<HashMap<Url, Arc<Login>>>,
}

pub struct Repository {
    http: Arc<Http>,
    /// Ends in `/v2/<repository>`.
    pub url: Url,
    login: Arc<Login>,
}

fn locate(source: &ImageSource, credentials: &Credentials) -> Result<Url> {
    let registry = if source.registry == "docker.io" {
        "registry-1.docker.io"
    } else {
        &source.registry
    };
    // As Docker and ORAS have it.
    let is_local =
        ["localhost", "127.0.0.1"].contains(&registry.split(':').next().unwrap_or_default());
    let scheme = if credentials.flag(OCI_PLAIN_HTTP)?.unwrap_or(is_local) {
        "http"
    } else {
        "https"
    };
    Url::parse(&format!("{scheme}://{registry}/v2/{}", source.repository))
        .map_err(|_| Error::invalid("the registry's name is malformed"))
}

impl Repositories {
    pub fn new(http: Arc<Http>, credentials: &Credentials) -> Self {
        Self {
            http,
            credentials: credentials.clone(),
            logins: Mutex::default(),
        }
    }

    pub fn of(&self, source: &ImageSource) -> Result<Repository> {
        Ok(self.at(&locate(source, &self.credentials)?))
    }

    pub fn at(&self, url: &Url) -> Repository {
        let log_in = || Arc::new(Login::new(self.http.clone(), url, &self.credentials));
        let login = self
            .logins
            .lock()
            .unwrap()
            .entry(url.clone())
            .or_insert_with(log_in)
            .clone();
        Repository {
            http: self.http.clone(),
            url: url.clone(),
            login,
        }
    }
}

impl Repository {
    fn call(&self, kind: &str, reference: &Reference) -> Call {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{kind}/{reference}", self.url.path()));
        Call::get(url).signed_by(self.login.clone())
    }

    pub fn blob_call(&self, digest: Digest) -> Call {
        self.call("blobs", &Reference::Digest(digest))
    }

    /// A small one, such as a config.
    pub async fn blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let content = self.http.fetch(&self.blob_call(digest), refusal).await?.1;
        check_digest("config", digest, &content).map(|()| content)
    }

    /// Not verified, so it may only guide how the blob is read.
    pub async fn start_of_blob(&self, digest: Digest, bytes: u64) -> Result<Vec<u8>> {
        Ok(self
            .http
            .fetch_start(&self.blob_call(digest).range(&(0..bytes)), refusal, bytes)
            .await?
            .1)
    }

    pub fn file(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let Check::Sha256(digest) = file.check else {
            return Err(Error::new(Reason::Internal, "a layer has no digest"));
        };
        Ok(Arc::new(HttpFile::new(
            &self.http,
            self.blob_call(digest),
            file,
            refusal,
        )))
    }

    /// Follows an index to its manifest. The digest is that of what the reference itself names.
    pub async fn manifest(&self, reference: &Reference) -> Result<(Digest, Manifest)> {
        let mut reference = reference.clone();
        let mut first = None;
        for _ in 0..=MAX_NESTED_INDEXES {
            let mut call = self.call("manifests", &reference);
            call.headers
                .insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
            let content = self.http.fetch(&call, refusal).await?.1;
            let digest = Digest::of(&content);
            if let Reference::Digest(asked) = reference {
                check_digest("manifest", asked, &content)?;
            }
            let manifest: Manifest = serde_json::from_slice(&content)
                .map_err(|_| misbehaved(&self.url, "gives no OCI manifest with SHA-256 digests"))?;
            let named = *first.get_or_insert(digest);
            match manifest.chosen_from_index()? {
                Some(inner) => reference = Reference::Digest(inner),
                None => return Ok((named, manifest)),
            }
        }
        Err(misbehaved(
            &self.url,
            "gives indexes that only lead to further indexes",
        ))
    }
}

fn check_digest(what: &str, expected: Digest, content: &[u8]) -> Result<()> {
    let actual = Digest::of(content);
    if actual == expected {
        return Ok(());
    }
    let remedy = "check the registry, and any proxy between";
    Err(Error::new(
        Reason::DigestMismatch,
        format!("the {what} should have sha256:{expected}, but has sha256:{actual}; {remedy}"),
    ))
}

pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    match reply.response.status().as_u16() {
        401 | 403 => {
            let remedy = match reply.said.mentions("expired") {
                true => "the login in the Docker config has expired: log in again",
                false => {
                    "the repository is missing or private: check its name, and give a Docker config with a login for it, \
                     not a credential helper"
                }
            };
            Error::new(
                Reason::AccessDenied,
                format!("{host} refuses access ({answer}); {remedy}"),
            )
        }
        404 => {
            let remedy = if reply.said.code == "BLOB_UNKNOWN" {
                "push the artifact again"
            } else {
                "check the name"
            };
            Error::new(
                Reason::SourceNotFound,
                format!("{host} has no such repository, tag or layer ({answer}); {remedy}"),
            )
        }
        _ => reply.unexpected(),
    }
}
