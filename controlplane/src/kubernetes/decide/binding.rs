//! Gets Kubernetes' binder to bind a claim to its volume without delay.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use serde_json::json;

use super::{Change, Step};

/// On a claim: the version of its volume that it was last touched for.
const SEEN: &str = "modelcache.dev/volume-version";

pub fn phase(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.status.as_ref()?.phase.as_deref()
}

/// For a claim that is not bound yet.
pub fn help_binding(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> Option<Step> {
    let bound_to = volume.spec.as_ref()?.claim_ref.as_ref()?.uid.as_ref();
    if bound_to.is_some_and(|uid| Some(uid) != claim.metadata.uid.as_ref()) {
        // The claim's name stays in the reference, or another namespace could take the volume.
        let released = json!({ "claimRef": { "uid": null, "resourceVersion": null } });
        let patch = json!({ "metadata": { "resourceVersion": volume.resource_version() }, "spec": released });
        return Some(Step::on(volume, Change::Merge(patch)));
    }
    // The binder looks at a claim when it changes, and else only every 15 s. That also holds when it has bound the
    // volume and then met a conflict, which is common on a busy cluster.
    let touch = json!({ "metadata": { "annotations": { SEEN: volume.resource_version() } } });
    (claim.annotations().get(SEEN) != volume.metadata.resource_version.as_ref())
        .then(|| Step::on(claim, Change::Merge(touch)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    /// The name of the object that is patched, and the patch. The volume has version 7, and the claim the uid `ours`.
    fn patch(bound_to: Option<&str>, seen: &str) -> Option<(String, Value)> {
        let volume = json!({
            "metadata": { "name": "volume", "resourceVersion": "7" },
            "spec": { "claimRef": { "name": "claim", "uid": bound_to } },
        });
        let claim = json!({ "metadata": { "name": "claim", "uid": "ours", "annotations": { SEEN: seen } } });
        let step = help_binding(&from_value(volume).unwrap(), &from_value(claim).unwrap())?;
        let Change::Merge(patch) = step.change else {
            panic!("not a merge patch")
        };
        Some((step.target.name, patch))
    }

    #[test]
    fn a_claim_is_touched_once_for_each_version_of_its_volume_also_when_half_bound() {
        let touch = json!({ "metadata": { "annotations": { SEEN: "7" } } });
        for bound_to in [None, Some("ours")] {
            assert_eq!(
                patch(bound_to, "6"),
                Some(("claim".into(), touch.clone())),
                "{bound_to:?}"
            );
            assert_eq!(patch(bound_to, "7"), None, "{bound_to:?}");
        }
    }

    #[test]
    fn a_volume_is_released_from_an_earlier_claim_and_stays_reserved_by_name() {
        let (name, patch) = patch(Some("earlier"), "7").unwrap();
        assert_eq!(name, "volume");
        assert_eq!(
            patch["spec"],
            json!({ "claimRef": { "uid": null, "resourceVersion": null } })
        );
    }
}
