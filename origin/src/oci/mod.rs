//! OCI registries: ModelPack, ORAS artifacts and modelcar images.

mod layers;
mod login;

use std::sync::Arc;

use modelcache_manifest::{
    Check, Digest, ImageSource, Origin, Pin, PinnedFile, Problem, Reason, Reference, Request, Result, weights,
};
use reqwest::header::{ACCEPT, HeaderValue};
use url::Url;

use self::{layers::Manifest, login::Login};
use crate::{
    Credentials, FileSource, Resolved,
    credentials::names::OCI_PLAIN_HTTP,
    file::HttpFile,
    http::{Call, Http, Reply, host, misbehaved},
    listing::check_shards,
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";
const MAX_NESTED_INDEXES: usize = 3;

pub struct Repository {
    http: Arc<Http>,
    /// Ends in `/v2/<repository>`.
    url: Url,
    login: Arc<Login>,
}

fn locate(source: &ImageSource, credentials: &Credentials) -> Result<Url> {
    let registry = if source.registry == "docker.io" { "registry-1.docker.io" } else { &source.registry };
    // As Docker and ORAS have it.
    let is_local = ["localhost", "127.0.0.1"].contains(&registry.split(':').next().unwrap_or_default());
    let scheme = if credentials.flag(OCI_PLAIN_HTTP)?.unwrap_or(is_local) { "http" } else { "https" };
    Url::parse(&format!("{scheme}://{registry}/v2/{}", source.repository))
        .map_err(|_| Problem::invalid("the registry's name is malformed"))
}

impl Repository {
    pub fn new(http: Arc<Http>, url: &Url, credentials: &Credentials) -> Self {
        Self { login: Arc::new(Login::new(http.clone(), url, credentials)), http, url: url.clone() }
    }

    fn call(&self, kind: &str, reference: &Reference) -> Call {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{kind}/{reference}", self.url.path()));
        Call::get(url).signed_by(self.login.clone())
    }

    pub fn file(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let Check::Sha256(digest) = file.check else {
            return Err(Problem::new(Reason::Internal, "a layer has no digest"));
        };
        Ok(Arc::new(HttpFile::new(&self.http, self.call("blobs", &Reference::Digest(digest)), file, refusal)))
    }

    /// Follows an index to its manifest. The digest is that of what the reference itself names.
    async fn manifest(&self, reference: &Reference) -> Result<(Digest, Manifest)> {
        let (mut reference, mut first) = (reference.clone(), None);
        for _ in 0..=MAX_NESTED_INDEXES {
            let mut call = self.call("manifests", &reference);
            call.headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
            let content = self.http.fetch(&call, refusal).await?.1;
            let digest = Digest::of(&content);
            if matches!(reference, Reference::Digest(asked) if asked != digest) {
                let message = format!(
                    "the manifest should have {reference}, but has sha256:{digest}; check the registry, and any proxy between"
                );
                return Err(Problem::new(Reason::DigestMismatch, message));
            }
            let manifest: Manifest = serde_json::from_slice(&content)
                .map_err(|_| misbehaved(&self.url, "gives no OCI manifest with SHA-256 digests"))?;
            let named = *first.get_or_insert(digest);
            match manifest.chosen_from_index() {
                Some(inner) => reference = Reference::Digest(inner),
                None => return Ok((named, manifest)),
            }
        }
        Err(misbehaved(&self.url, "gives indexes that only lead to further indexes"))
    }
}

pub async fn resolve(
    http: Arc<Http>,
    source: &ImageSource,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let repository = Repository::new(http, &locate(source, credentials)?, credentials);
    let (digest, manifest) = repository.manifest(&source.reference).await?;
    let (listing, archives) = manifest.files(request)?;
    let call_for =
        |path: &str| repository.call("blobs", &Reference::Digest(manifest.digest_of(path).unwrap_or(digest)));
    let mut warnings = check_shards(&listing.listed, &repository.http, call_for, refusal).await?;
    if let Some(asked) =
        request.sha256.filter(|asked| archives.is_some() || listing.chosen[0].check != Check::Sha256(*asked))
    {
        let message =
            format!("no layer is a plain file with SHA-256 {asked}; to pin an image, write @sha256:… after its name");
        return Err(Problem::new(Reason::DigestMismatch, message));
    }
    let pin = Pin::new(Origin::Image { url: repository.url, digest: digest.to_string(), archives }, listing.chosen)?;
    warnings.extend(weights::duplicate_formats(&pin));
    Ok(Resolved { pin, warnings })
}

fn refusal(reply: &Reply) -> Problem {
    let (status, host) = (reply.response.status(), host(&reply.url));
    match status.as_u16() {
        401 | 403 => Problem::new(
            Reason::AccessDenied,
            format!(
                "{host} refuses access ({status}): the repository is missing or private; check its name, and give a Docker config with a login for it, not a credential helper"
            ),
        ),
        404 => {
            Problem::new(Reason::SourceNotFound, format!("{host} has no such repository, tag or layer; check the name"))
        }
        _ => misbehaved(&reply.url, format!("answered {status}")),
    }
}
