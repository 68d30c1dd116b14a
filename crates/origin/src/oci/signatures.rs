//! Finds the signatures of an artifact: the bundles that refer to it, and its layer `model.sig`.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use modelcache_manifest::{
    Digest, Evidence, Pin, Result,
    oci::{Descriptor, Manifest},
    signature::{MAX_SIGNATURES, SIGNATURE_FILE, Unusable, is_signature_type},
};
use url::Url;

use super::{Repositories, layers, read_config, refusal::refusal, repository::Repository};
use crate::{Credentials, http::Http, signatures};

/// Every version's media type starts with this.
const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";
const PREDICATE_ANNOTATION: &str = "dev.sigstore.bundle.predicateType";
/// The limit on the referrers that may be signatures. Each costs a request.
const MAX_REFERRERS: usize = 4 * MAX_SIGNATURES;
const REQUESTS_AT_ONCE: usize = 8;

pub async fn find(
    http: Arc<Http>,
    url: &Url,
    digest: Digest,
    pin: &Pin,
    credentials: &Credentials,
) -> Result<Evidence> {
    let repository = &Repositories::new(http.clone(), credentials).at(url);
    let mut evidence = Evidence::default();
    let ((documents, manifest), referrers) =
        futures::try_join!(repository.documents(digest), repository.referrers(digest))?;
    evidence.manifests = documents;

    let referrers = Vec::from_iter(referrers.into_iter().filter(may_be_signature));
    if referrers.len() > MAX_REFERRERS {
        evidence.unusable = Some(Unusable::TooLarge);
    }
    let latest = referrers.into_iter().rev().take(MAX_REFERRERS);
    let bundles = stream::iter(latest)
        .map(|referrer| bundle_in(repository, referrer.digest))
        .buffered(REQUESTS_AT_ONCE);
    let bundles: Vec<_> = bundles.try_collect().await?;

    let layer = signature_layer(repository, &manifest, pin).await?;
    for blob in layer.into_iter().chain(bundles.into_iter().flatten()) {
        let content = signatures::read(&http, &repository.blob_call(blob), refusal).await?;
        content.inspect(|content| evidence.add_file(content));
        if evidence.unusable.is_some() && !evidence.signatures.is_empty() {
            break;
        }
    }

    if evidence.signatures.is_empty() && repository.has_older_cosign_signature(digest).await? {
        evidence.unusable.get_or_insert(Unusable::OlderCosign);
    }
    Ok(evidence)
}

/// Where a registry lacks the API for referrers, cosign lists a bundle by its empty config's type.
fn may_be_signature(referrer: &Descriptor) -> bool {
    let kind = referrer
        .artifact_type
        .as_deref()
        .unwrap_or(layers::EMPTY_TYPE);
    let predicate = referrer.annotation(PREDICATE_ANNOTATION);
    (kind.starts_with(BUNDLE_TYPE) || kind == layers::EMPTY_TYPE)
        && predicate.is_none_or(is_signature_type)
}

/// Attestations, such as bills of materials, are bundles too, and are left out.
async fn bundle_in(repository: &Repository, referrer: Digest) -> Result<Option<Digest>> {
    let manifest = match repository.documents(referrer).await {
        Ok((_, manifest)) => manifest,
        Err(error) if signatures::is_absent(&error) => return Ok(None),
        Err(error) => return Err(error),
    };
    let is_bundle = |kind: &str| kind.starts_with(BUNDLE_TYPE);
    let predicate = manifest.annotations.get(PREDICATE_ANNOTATION);
    Ok(manifest.layers().first().and_then(|layer| {
        let kinds = [manifest.artifact_type.as_deref(), Some(layer.media_type())];
        let is_signature = kinds.into_iter().flatten().any(is_bundle)
            && predicate.is_none_or(|predicate| is_signature_type(predicate));
        is_signature.then_some(layer.digest)
    }))
}

async fn signature_layer(
    repository: &Repository,
    manifest: &Manifest,
    pin: &Pin,
) -> Result<Option<Digest>> {
    let mut files = pin.files().iter();
    if let Some(file) = files.find(|file| file.path.as_str() == SIGNATURE_FILE) {
        return Ok(file.sha256());
    }
    let config = read_config(repository, manifest).await?;
    let layers = layers::classify(manifest, &config);
    let layer = layers.iter().find(|layer| layer.is_file(SIGNATURE_FILE));
    Ok(layer.map(|layer| layer.digest))
}
