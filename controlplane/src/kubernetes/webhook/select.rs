//! Chooses the revisions that a pod gets. No I/O.

use modelcache_manifest::{Error, Name, PinId, Reason, Result, Source, is_commit, link, quoted};
use serde_json::Value;

use super::{
    annotations::RequestedModel,
    claim::UsableClaim,
    hold::Hold,
    pod::{self, Mount},
};
use crate::{
    kubernetes::crds::model::AnyModel,
    model::{Model, Rollout, Status},
};

/// The number of hex digits in a revision's name.
const REVISION_LENGTH: usize = 12;

/// The model that a name in a pod's annotation refers to.
pub struct ResolvedModel {
    pub model: Model,
    pub status: Status,
    /// If the stored rollout is unreadable, this is the revision that was last served.
    pub frozen_at: Option<String>,
}

impl ResolvedModel {
    pub fn new(object: AnyModel) -> Result<Self> {
        let frozen_at = object
            .unreadable()
            .and_then(|unreadable| unreadable.revisions.into_iter().next());
        Ok(Self {
            model: object.model()?,
            status: object.stored_status(),
            frozen_at,
        })
    }

    /// Returns the name to mount from the model's folder when a pod asks for no version.
    fn default_sub_path(&self, group: &Name) -> String {
        if let Some(revision) = &self.frozen_at {
            return revision.clone();
        }

        // Until some node has had a complete replica, the serving revision may still be replaced,
        // for example when the source is corrected. The pod then mounts the link to the first
        // revision that is completed.
        let rollout = &self.status.rollout;
        match rollout.serving_in(group) {
            Some(serving) if rollout.first.is_some() => serving.pin.revision(),
            _ => self.model.first_link(),
        }
    }

    /// Returns the name in the model's folder that will always lead to `version`.
    fn sub_path_for(
        &self,
        name: &Name,
        version: &str,
        warnings: &mut Vec<String>,
    ) -> Result<String> {
        let rollout = &self.status.rollout;
        if let Some(known) = rollout.with_version(version) {
            let is_held = rollout
                .revisions()
                .chain(rollout.kept(&self.model.spec))
                .any(|held| held.pin == known.pin);
            // An origin has its old commits, but not what was overwritten.
            if !is_held && known.commit.is_none() {
                warnings.push(format!(
                    "{name}@{version} is older than the model's keepRevisions; the pod will wait \
                     if its files are gone"
                ));
            }
            return Ok(known.pin.revision());
        }

        let is_unabbreviated = is_commit(version) || version.len() == REVISION_LENGTH;
        if !is_unabbreviated {
            return Err(Error::invalid(format!(
                "{name} has no commit or revision {version}; to wait for one that is still to \
                 come, give the whole commit or revision"
            )));
        }
        warnings.push(format!(
            "the pod will wait until the source of {name} resolves to {version}"
        ));
        Ok(version.to_owned())
    }

    /// Returns the name to mount for a pod that is held to the revision of other pods.
    fn held_sub_path(&self, name: &Name, group: &Name, hold: &Hold) -> Result<String> {
        if let Some(sub_path) = pod::sub_path_of(&hold.leader, name) {
            return Ok(sub_path.to_owned());
        }
        let rollout = &self.status.rollout;
        if rollout.promotions.is_empty() {
            return Ok(self.default_sub_path(group));
        }
        match rollout
            .served_at(group, hold.since)
            .and_then(|pin| rollout.revision(pin))
        {
            Some(revision) => Ok(revision.pin.revision()),
            None => Err(Error::new(
                Reason::RevisionNotFound,
                format!(
                    "{name} has forgotten the revision that the pod's owner was created with; \
                     restart the rollout to get the present one"
                ),
            )),
        }
    }

    /// Whether a restored pod's `subPath` leads to a revision, or can still come to.
    fn knows(&self, sub_path: &str) -> bool {
        self.frozen_at.is_some()
            || link::is_first(sub_path)
            || self.status.rollout.mounted_as(sub_path).is_some()
    }

    fn is_from_hub(&self) -> bool {
        let request = self.model.spec.request();
        self.model.spec.hub_name.is_some()
            || request.is_ok_and(|request| matches!(request.source, Source::Hub(_)))
    }

    pub fn describe_groups(&self) -> String {
        let groups = self.model.spec.node_groups.join(" and ");
        format!("{} is on {groups}", self.model.key.name)
    }
}

fn check_is_allowed(model: &Name, pin: PinId, rollout: &Rollout) -> Result<()> {
    let verdict = rollout.verdicts.get(&pin);
    let Some((_, error)) = verdict.and_then(|verdict| verdict.prohibitions().next()) else {
        return Ok(());
    };
    let message = format!(
        "a ModelPolicy forbids revision {} of {model}, with {}; see the model's conditions",
        pin.revision(),
        error.reason
    );
    Err(Error::new(error.reason, message))
}

/// What decides a pod's revisions, apart from the models themselves.
pub struct Selector<'a> {
    pub group: &'a Name,
    pub spec: &'a Value,
    pub hold: Option<&'a Hold>,
    /// It gains the warnings for whoever creates the pod.
    pub warnings: &'a mut Vec<String>,
}

impl Selector<'_> {
    /// Chooses what the pod mounts of one model.
    pub fn mount(
        &mut self,
        requested: &RequestedModel,
        resolved: &ResolvedModel,
        claim: UsableClaim,
    ) -> Result<Mount> {
        let name = &requested.name;
        let status = &resolved.status;
        let sub_path = self.sub_path(requested, resolved)?;
        if let Some(stalled) = status.true_condition("Stalled")
            && sub_path == resolved.model.first_link()
        {
            self.warnings.push(format!(
                "the pod will wait for {name}, which is stalled with {}; see its conditions",
                stalled.reason
            ));
        }
        let failure = status.true_condition("ClaimFailed");
        if let Some(failure) = failure.filter(|failure| {
            claim.object.is_none() && failure.reason != Reason::ClaimInUse.as_str()
        }) {
            self.warnings.push(format!(
                "the pod will wait, since the claim {} cannot be made, with {}; see the \
                 namespace's quota and the model's conditions",
                claim.name, failure.reason
            ));
        }
        let revision = status.rollout.mounted_in(self.group, &sub_path);
        // A shared model's policy may not be this namespace's. The admission policy knows that.
        if let Some(revision) = revision.filter(|_| !resolved.model.key.is_cluster_wide()) {
            check_is_allowed(name, revision.pin, &status.rollout)?;
        }
        Ok(Mount {
            model: name.clone(),
            claim: claim.name,
            path: requested.path.clone(),
            revision: revision.map(|revision| revision.pin.revision()),
            sub_path: Some(sub_path),
            is_from_hub: resolved.is_from_hub(),
        })
    }

    /// A version in the annotation comes first, then the choice of an earlier admission, then the
    /// revision of the owner's other pods, and then the revision that the model serves.
    fn sub_path(&mut self, requested: &RequestedModel, resolved: &ResolvedModel) -> Result<String> {
        let name = &requested.name;
        if let Some(version) = &requested.version {
            return resolved.sub_path_for(name, version, self.warnings);
        }
        match pod::earlier_sub_path(self.spec, requested) {
            Some(sub_path) if resolved.knows(sub_path) => return Ok(sub_path.to_owned()),
            Some(sub_path) => self.warnings.push(format!(
                "the pod had the revision {} of {name}, which the model does not know, so it gets \
                 the present one",
                quoted(sub_path)
            )),
            None => {}
        }
        match self.hold {
            Some(hold) => resolved.held_sub_path(name, self.group, hold),
            None => Ok(resolved.default_sub_path(self.group)),
        }
    }
}
