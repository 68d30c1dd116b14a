//! What arrives over the wire is checked like any other input: names become folders.

use modelcache_manifest::{
    Assignment, Capacity, CopyReport, CopyState, Desired, Digest, Identity, ModelKey, NodeReport, PinId, Problem,
    Reason, Result, Revision, Selection, Verification,
};

use crate::fleet;

fn all<A, B: TryFrom<A, Error = Problem>>(items: Vec<A>) -> Result<Vec<B>> {
    items.into_iter().map(B::try_from).collect()
}

fn digest(text: &str) -> Result<Option<Digest>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

impl fleet::RevisionRef {
    pub fn new(key: &ModelKey, pin: PinId) -> Self {
        Self { namespace: key.namespace.to_string(), name: key.name.to_string(), pin: pin.to_string() }
    }

    pub fn parse(reference: Option<Self>) -> Result<(ModelKey, PinId)> {
        let Self { namespace, name, pin } = reference.unwrap_or_default();
        Ok((ModelKey::parse(&namespace, &name)?, pin.parse()?))
    }
}

impl From<&Problem> for fleet::Problem {
    fn from(problem: &Problem) -> Self {
        Self { reason: problem.reason.to_string(), message: problem.message.clone() }
    }
}

impl From<fleet::Problem> for Problem {
    fn from(problem: fleet::Problem) -> Self {
        Self::new(Reason::named(&problem.reason), problem.message)
    }
}

impl From<&Identity> for fleet::Identity {
    fn from(identity: &Identity) -> Self {
        Self {
            source: identity.source.clone(),
            include: identity.selection.include(),
            exclude: identity.selection.exclude(),
            sha256: identity.sha256.map(String::from).unwrap_or_default(),
        }
    }
}

impl TryFrom<fleet::Identity> for Identity {
    type Error = Problem;

    fn try_from(identity: fleet::Identity) -> Result<Self> {
        let selection = Selection::new(&identity.include, &identity.exclude)?;
        Ok(Self { selection, sha256: digest(&identity.sha256)?, source: identity.source })
    }
}

impl From<&Revision> for fleet::Revision {
    fn from(revision: &Revision) -> Self {
        Self {
            pin: revision.pin.to_string(),
            seal: revision.seal.map(String::from).unwrap_or_default(),
            identity: Some((&revision.identity).into()),
            commit: revision.commit.clone().unwrap_or_default(),
            bytes: revision.bytes,
            files: revision.files,
            verified: revision.verification == Verification::Verified,
        }
    }
}

impl TryFrom<fleet::Revision> for Revision {
    type Error = Problem;

    fn try_from(revision: fleet::Revision) -> Result<Self> {
        Ok(Self {
            pin: revision.pin.parse()?,
            seal: digest(&revision.seal)?,
            identity: revision.identity.unwrap_or_default().try_into()?,
            commit: Some(revision.commit).filter(|commit| !commit.is_empty()),
            bytes: revision.bytes,
            files: revision.files,
            verification: if revision.verified { Verification::Verified } else { Verification::Recorded },
        })
    }
}

impl From<&Assignment> for fleet::Assignment {
    fn from(model: &Assignment) -> Self {
        Self {
            namespace: model.key.namespace.to_string(),
            name: model.key.name.to_string(),
            identity: Some((&model.identity).into()),
            revisions: model.revisions.iter().map(Into::into).collect(),
            problem: model.problem.as_ref().map(Into::into),
            retry_token: model.retry_token.clone(),
        }
    }
}

impl TryFrom<fleet::Assignment> for Assignment {
    type Error = Problem;

    fn try_from(model: fleet::Assignment) -> Result<Self> {
        Ok(Self {
            key: ModelKey::parse(&model.namespace, &model.name)?,
            identity: model.identity.unwrap_or_default().try_into()?,
            revisions: all(model.revisions)?,
            problem: model.problem.map(Into::into),
            retry_token: model.retry_token,
        })
    }
}

impl From<&Desired> for fleet::ConnectResponse {
    fn from(desired: &Desired) -> Self {
        Self { epoch: desired.epoch, models: desired.models.iter().map(Into::into).collect(), ..Self::default() }
    }
}

impl TryFrom<fleet::ConnectResponse> for Desired {
    type Error = Problem;

    fn try_from(desired: fleet::ConnectResponse) -> Result<Self> {
        Ok(Self { epoch: desired.epoch, models: all(desired.models)? })
    }
}

impl From<&NodeReport> for fleet::ConnectRequest {
    fn from(report: &NodeReport) -> Self {
        let copies = report.copies.iter().map(|copy| fleet::Copy {
            revision: Some(fleet::RevisionRef::new(&copy.key, copy.pin)),
            state: copy.state.as_str().into(),
            problem: copy.state.problem().map(Into::into),
            bytes_done: copy.bytes_done,
            bytes_total: copy.bytes_total,
        });
        let Capacity { total_bytes, free_bytes } = report.capacity;
        Self { hello: None, total_bytes, free_bytes, copies: copies.collect() }
    }
}

impl TryFrom<fleet::Copy> for CopyReport {
    type Error = Problem;

    fn try_from(copy: fleet::Copy) -> Result<Self> {
        let (key, pin) = fleet::RevisionRef::parse(copy.revision)?;
        let state = match (copy.state.as_str(), copy.problem) {
            (_, Some(problem)) => CopyState::Failed(problem.into()),
            ("Ready", _) => CopyState::Ready,
            ("Fetching", _) => CopyState::Fetching,
            _ => CopyState::Queued,
        };
        Ok(Self { key, pin, state, bytes_done: copy.bytes_done, bytes_total: copy.bytes_total })
    }
}

impl TryFrom<fleet::ConnectRequest> for NodeReport {
    type Error = Problem;

    fn try_from(report: fleet::ConnectRequest) -> Result<Self> {
        let capacity = Capacity { total_bytes: report.total_bytes, free_bytes: report.free_bytes };
        Ok(Self { capacity, copies: all(report.copies)? })
    }
}
