//! Lets a caller show that it may write a model, without giving its credentials away. No I/O.
//!
//! A kubeconfig may have only a client certificate, which the control plane cannot check. So the
//! caller annotates the model with the hash of a fresh secret, and then shows the secret.

use std::collections::BTreeMap;

use modelcache_manifest::Digest;

use crate::engine::uploads::new_secret;

/// A proof is good for this long before and after the time that it states.
const TOLERANCE_SECONDS: u64 = 600;

/// `now` is in seconds since 1970.
pub fn new(now: u64) -> String {
    format!("{now}.{}", new_secret())
}

/// Each proof has an annotation of its own, so that two callers do not disturb each other.
pub fn annotation(proof: &str) -> String {
    format!("modelcache.dev/upload-{}", Digest::of(proof).prefix(40))
}

pub fn holds(proof: &str, annotations: Option<&BTreeMap<String, String>>, now: u64) -> bool {
    let time = proof
        .split_once('.')
        .and_then(|(time, _)| time.parse::<u64>().ok());
    time.is_some_and(|time| time.abs_diff(now) <= TOLERANCE_SECONDS)
        && annotations.is_some_and(|annotations| annotations.contains_key(&annotation(proof)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_itself_proves_anything_and_not_for_long() {
        let proof = new(1000);
        let annotations = [(annotation(&proof), String::new())].into();
        assert!(holds(&proof, Some(&annotations), 1600));
        assert!(!holds(&proof, Some(&annotations), 1601));
        assert!(!holds(&proof, None, 1000));
        assert!(!holds(&new(1000), Some(&annotations), 1000));
        assert!(!holds(&annotation(&proof), Some(&annotations), 1000));
    }
}
