//! Converts the desired state of a node: its assignments, and what its pods mount.

use std::collections::BTreeMap;

use modelcache_manifest::{
    Assignment, Desired, Error, Forbidden, Identity, InUse, ModelKey, Mounts, Name, Need, PinId,
    Reason, Result, Revision, Selection, Staging, Verification, Writing, link, quoted,
};

use super::{Skipped, convert_all, parse_optional};
use crate::fleet;

impl From<&Identity> for fleet::Identity {
    fn from(identity: &Identity) -> Self {
        Self {
            source: identity.source.clone(),
            include: identity.selection.include(),
            exclude: identity.selection.exclude(),
            sha256: identity.sha256.map(String::from).unwrap_or_default(),
            unpack: identity.unpack,
            written_as: identity.written_as.clone(),
        }
    }
}

impl TryFrom<fleet::Identity> for Identity {
    type Error = Error;

    fn try_from(identity: fleet::Identity) -> Result<Self> {
        let selection = Selection::new(&identity.include, &identity.exclude)?;
        Ok(Self {
            selection,
            sha256: parse_optional(&identity.sha256)?,
            source: identity.source,
            unpack: identity.unpack,
            written_as: identity.written_as,
        })
    }
}

impl From<&Revision> for fleet::Revision {
    fn from(revision: &Revision) -> Self {
        Self {
            pin: revision.pin.to_string(),
            seal: revision
                .seal
                .map(|seal| seal.to_string())
                .unwrap_or_default(),
            identity: Some((&revision.identity).into()),
            commit: revision.commit.clone().unwrap_or_default(),
            bytes: revision.bytes,
            files: revision.files,
            verified: revision.verification == Verification::Verified,
        }
    }
}

impl TryFrom<fleet::Revision> for Revision {
    type Error = Error;

    fn try_from(revision: fleet::Revision) -> Result<Self> {
        let verification = if revision.verified {
            Verification::Verified
        } else {
            Verification::Recorded
        };
        Ok(Self {
            pin: revision.pin.parse()?,
            seal: parse_optional(&revision.seal)?,
            identity: revision.identity.unwrap_or_default().try_into()?,
            commit: Some(revision.commit).filter(|commit| !commit.is_empty()),
            bytes: revision.bytes,
            files: revision.files,
            verification,
            checksums: BTreeMap::new(),
            is_uploaded: false,
        })
    }
}

impl From<&Forbidden> for fleet::Forbidden {
    fn from(forbidden: &Forbidden) -> Self {
        Self {
            pin: forbidden.pin.to_string(),
            policy: forbidden.policy.clone(),
            namespaces: Vec::from_iter(forbidden.namespaces.iter().map(ToString::to_string)),
            problem: Some((&forbidden.error).into()),
        }
    }
}

impl TryFrom<fleet::Forbidden> for Forbidden {
    type Error = Error;

    fn try_from(forbidden: fleet::Forbidden) -> Result<Self> {
        let namespaces = forbidden.namespaces.iter().map(|name| name.parse());
        Ok(Self {
            pin: forbidden.pin.parse()?,
            policy: forbidden.policy,
            namespaces: namespaces.collect::<Result<_>>()?,
            error: forbidden.problem.unwrap_or_default().into(),
        })
    }
}

impl From<&Assignment> for fleet::Assignment {
    fn from(model: &Assignment) -> Self {
        let links = model
            .links
            .iter()
            .map(|(name, pin)| (name.clone(), pin.to_string()))
            .collect();
        let needs = model
            .needs
            .iter()
            .map(|(pin, need)| (pin.to_string(), *need == Need::Awaited))
            .collect();

        Self {
            namespace: model.key.namespace.to_string(),
            name: model.key.name.to_string(),
            identity: Some((&model.identity).into()),
            revisions: model.revisions.iter().map(Into::into).collect(),
            earlier: model.earlier.iter().map(Into::into).collect(),
            history: model.history.clone(),
            kept: model.kept.clone(),
            protected: model.protected.clone(),
            collection: model
                .collection
                .clone()
                .map(String::from)
                .unwrap_or_default(),
            hub_name: model.hub_name.clone().map(String::from).unwrap_or_default(),
            is_shared: model.is_shared,
            needs_approval: model.needs_approval,
            forbidden: model.forbidden.iter().map(Into::into).collect(),
            holds_current: model.holds_current,
            links,
            needs,
            namespaces: model.namespaces.iter().map(ToString::to_string).collect(),
            tenant: model.tenant.clone(),
            problem: model.error.as_ref().map(Into::into),
            retry_token: model.retry_token.clone(),
            is_frozen: model.is_frozen,
            priority: model.priority,
            writing: model.writing.as_ref().map(encode_writing),
        }
    }
}

fn encode_writing(writing: &Writing) -> fleet::Writing {
    let pin = writing.pin.to_string();
    match &writing.staging {
        Some(staging) => fleet::Writing {
            pin,
            run: staging.run.to_string(),
            most_bytes: staging.most_bytes,
            is_written: staging.is_written,
        },
        None => fleet::Writing {
            pin,
            ..fleet::Writing::default()
        },
    }
}

fn parse_writing(writing: &fleet::Writing) -> Result<Writing> {
    let staging = parse_optional(&writing.run)?.map(|run| Staging {
        run,
        most_bytes: writing.most_bytes,
        is_written: writing.is_written,
    });
    Ok(Writing {
        pin: writing.pin.parse()?,
        staging,
    })
}

fn parse_link(name: &str, pin: &str) -> Result<(String, PinId)> {
    if !link::is_safe(name) {
        return Err(Error::invalid(
            "it is no plain file name; fix the subPath of the pod that mounts it",
        ));
    }
    Ok((name.into(), pin.parse()?))
}

fn parse_need(pin: &str, is_awaited: bool) -> Result<(PinId, Need)> {
    let need = if is_awaited {
        Need::Awaited
    } else {
        Need::Prefetch
    };
    Ok((pin.parse()?, need))
}

impl fleet::Assignment {
    /// Parses as much of the assignment as is valid, and records the rest in `skipped`.
    ///
    /// A bad link is left out. A bad namespace or name gives `None`. Any other bad field gives a
    /// frozen assignment.
    fn parse(self, skipped: &mut Skipped) -> Option<Assignment> {
        let key = ModelKey::parse_stored(&self.namespace, &self.name);
        let key = skipped.ok_or_record("an assignment", key)?;
        let links = self.parse_links(&key, skipped);

        match self.parse_without_links(key.clone()) {
            Ok(model) => Some(Assignment { links, ..model }),
            Err(cause) => {
                let remedy = "run the same release on the daemon as on the control plane";
                let message = format!("the daemon cannot read its assignment ({cause}); {remedy}");
                let error = Error::new(Reason::AssignmentUnreadable, message);
                skipped.0.push(error.clone().about(&key));
                Some(self.into_frozen(key, error))
            }
        }
    }

    fn parse_links(&self, key: &ModelKey, skipped: &mut Skipped) -> BTreeMap<String, PinId> {
        let mut links = BTreeMap::new();
        for (name, pin) in &self.links {
            let parsed = skipped.ok_or_record(
                format_args!("the link {} of {key}", quoted(name)),
                parse_link(name, pin),
            );
            if let Some((name, pin)) = parsed {
                links.insert(name, pin);
            }
        }
        links
    }

    fn parse_without_links(&self, key: ModelKey) -> Result<Assignment> {
        Ok(Assignment {
            key,
            identity: self.identity.clone().unwrap_or_default().try_into()?,
            revisions: convert_all(self.revisions.clone())?,
            earlier: convert_all(self.earlier.clone())?,
            history: self.history.clone(),
            links: BTreeMap::new(),
            kept: self.kept.clone(),
            protected: self.protected.clone(),
            collection: parse_optional(&self.collection)?,
            hub_name: parse_optional(&self.hub_name)?,
            is_shared: self.is_shared,
            needs_approval: self.needs_approval,
            forbidden: convert_all(self.forbidden.clone())?,
            holds_current: self.holds_current,
            needs: self
                .needs
                .iter()
                .map(|(pin, is_awaited)| parse_need(pin, *is_awaited))
                .collect::<Result<_>>()?,
            namespaces: convert_all(self.namespaces.clone())?,
            tenant: self.tenant.clone(),
            error: self.problem.clone().map(Into::into),
            retry_token: self.retry_token.clone(),
            writing: self.writing.as_ref().map(parse_writing).transpose()?,
            is_frozen: self.is_frozen,
            priority: self.priority,
        })
    }

    /// Builds a frozen assignment from the fields that do parse. It has no revisions, but their
    /// names are added to its history.
    fn into_frozen(self, key: ModelKey, error: Error) -> Assignment {
        let identity = Identity::try_from(self.identity.unwrap_or_default())
            .unwrap_or_else(|_| Identity::malformed());
        let history = self
            .revisions
            .iter()
            .chain(&self.earlier)
            .filter_map(|revision| revision.pin.parse::<PinId>().ok())
            .map(|pin| pin.revision())
            .chain(self.history)
            .collect();
        let needs = self
            .needs
            .iter()
            .filter_map(|(pin, is_awaited)| parse_need(pin, *is_awaited).ok())
            .collect();
        let namespaces = self
            .namespaces
            .iter()
            .filter_map(|name| name.parse::<Name>().ok())
            .collect();

        Assignment {
            needs_approval: self.needs_approval,
            forbidden: Vec::new(),
            kept: Vec::new(),
            protected: Vec::new(),
            collection: None,
            hub_name: None,
            is_shared: false,
            holds_current: false,
            key,
            identity,
            revisions: Vec::new(),
            earlier: Vec::new(),
            history,
            links: BTreeMap::new(),
            needs,
            namespaces,
            tenant: self.tenant,
            error: Some(error),
            retry_token: self.retry_token,
            writing: None,
            is_frozen: true,
            priority: self.priority,
        }
    }
}

impl From<&Desired> for fleet::ConnectResponse {
    fn from(desired: &Desired) -> Self {
        Self {
            epoch: desired.epoch,
            models: desired.models.iter().map(Into::into).collect(),
            ..Self::default()
        }
    }
}

impl fleet::ConnectResponse {
    /// Parses the desired state, and records its bad items in `skipped`.
    pub fn desired(self, skipped: &mut Skipped) -> Desired {
        Desired {
            epoch: self.epoch,
            models: self
                .models
                .into_iter()
                .filter_map(|model| model.parse(skipped))
                .collect(),
        }
    }
}

impl From<InUse> for fleet::InUse {
    fn from(in_use: InUse) -> Self {
        let models = in_use
            .into_iter()
            .map(|(key, mounts)| fleet::Mounts {
                namespace: key.namespace.into(),
                name: key.name.into(),
                names: mounts.names.into_iter().collect(),
                current_since: mounts.current_since,
                tenant: mounts.tenant,
            })
            .collect();
        Self { models }
    }
}

impl fleet::InUse {
    /// Fails if any model is bad, because a model that is skipped would count as not in use.
    pub fn parse(self) -> Result<InUse> {
        let mut in_use = InUse::new();
        for model in self.models {
            let key = ModelKey::parse_stored(&model.namespace, &model.name)?;
            let mounts = Mounts {
                names: model.names.into_iter().collect(),
                current_since: model.current_since,
                tenant: model.tenant,
            };
            in_use.insert(key, mounts);
        }
        Ok(in_use)
    }
}
