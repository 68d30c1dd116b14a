//! Judges a resolved source by policies, before any of its weights are fetched.

use std::time::UNIX_EPOCH;

use modelcache_manifest::{
    Approval, Candidate, Error, Origin, Pin, Policy, Reason, Result, Seal, redact,
};

use crate::{Credentials, Origins, Signatures, bucket, preview};

/// The policies that apply to one source.
#[derive(Clone, Default)]
pub struct Review {
    /// Each of these must hold.
    pub required: Vec<Policy>,
    /// These only warn.
    pub advisory: Vec<Policy>,
    pub source: String,
    /// See [`Candidate::address`].
    pub address: Option<String>,
}

impl Review {
    pub fn new(policies: &[Policy], source: String) -> Self {
        let (advisory, required) = policies.iter().cloned().partition(|it| it.only_warns);
        Self {
            required,
            advisory,
            source,
            address: None,
        }
    }

    pub fn signatures(&self) -> Signatures {
        let have_signers = |policies: &[Policy]| policies.iter().any(|it| it.signers.is_some());
        if have_signers(&self.required) {
            Signatures::Read
        } else if have_signers(&self.advisory) {
            Signatures::Try
        } else {
            Signatures::Skip
        }
    }

    /// The violations of the advisory policies.
    pub async fn warnings(&self, pin: &Pin, seal: Option<&Seal>) -> Vec<Error> {
        let mut violations = Vec::new();
        for policy in &self.advisory {
            let review = Self {
                required: vec![policy.clone()],
                ..self.clone()
            };
            violations.extend(review.judge(pin, seal).await.err());
        }
        violations
    }

    pub fn judge_source(&self) -> Result<()> {
        let mut policies = self.required.iter();
        policies.try_for_each(|policy| policy.judge_source(&self.source))
    }

    /// It runs on another thread, since a large signature takes a while.
    pub async fn judge(&self, pin: &Pin, seal: Option<&Seal>) -> Result<Approval> {
        if self.required.is_empty() {
            return Ok(Approval::default());
        }
        let (review, pin, seal) = (self.clone(), pin.clone(), seal.cloned());
        let judge = move || {
            let candidate = Candidate {
                source: &review.source,
                address: review.address.as_deref(),
                pin: &pin,
                seal: seal.as_ref(),
                now: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            };
            candidate.judge(&review.required)
        };
        let outcome = tokio::task::spawn_blocking(judge).await;
        outcome.unwrap_or_else(|_| Err(Error::stopped()))
    }
}

impl Origins {
    /// Returns the pin with the signed digests, which every download must then meet.
    pub async fn approve(
        &self,
        review: &Review,
        pin: Pin,
        credentials: &Credentials,
    ) -> Result<(Pin, Approval)> {
        match review.judge(&pin, None).await {
            Ok(approval) => Ok((pin.with_signed_digests(&approval.digests), approval)),
            // Only its digest tells a renamed file from an added one.
            Err(error) if error.reason == Reason::UnsignedFile => {
                let Ok(hashed) = self.hash_small_files(pin, credentials).await else {
                    return Err(error);
                };
                Err(review.judge(&hashed, None).await.err().unwrap_or(error))
            }
            Err(error) => Err(error),
        }
    }

    /// Reads the small files that have no SHA-256, and returns a pin in which they have one. That
    /// pin is for judging only.
    pub async fn hash_small_files(&self, pin: Pin, credentials: &Credentials) -> Result<Pin> {
        let files = self.files(&pin, credentials)?;
        let digests = preview::hash_small_files(&pin, &files).await?;
        Ok(pin.with_signed_digests(&digests))
    }
}

/// The endpoint that a pin's files are read from, if credentials have made that another than it
/// would be with `defaults`.
pub fn chosen_endpoint(pin: &Pin, defaults: &Credentials) -> Option<String> {
    let (actual, default) = match pin.origin() {
        Origin::Hub { endpoint, .. } => (endpoint, defaults.hub_endpoint()),
        Origin::Bucket {
            bucket,
            url,
            region,
            ..
        } => (url, bucket::locate(bucket, region, defaults)),
        _ => return None,
    };
    let address = redact(actual);
    let is_default = default.is_ok_and(|default| redact(&default) == address);
    (!is_default).then_some(address)
}
