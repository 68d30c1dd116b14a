//! What arrives over the wire is checked like any other input: names become folders.

use std::time::Duration;

use modelcache_manifest::{
    Assignment, Capacity, CopyReport, CopyState, Desired, FetchReport, Identity, InUse, MAX_SHARES, ModelKey, Mounts,
    Need, NodeReport, Peer, PinId, Problem, Reason, Result, Revision, Route, Selection, Staging, Supply, Traffic,
    Verification, Writing,
};

use crate::fleet;

fn all<A, B: TryFrom<A, Error = Problem>, C: FromIterator<B> + IntoIterator<Item = B>>(items: Vec<A>) -> Result<C> {
    items.into_iter().map(B::try_from).collect()
}

fn optional<T: std::str::FromStr<Err = Problem>>(text: &str) -> Result<Option<T>> {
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
        Ok(Self { selection, sha256: optional(&identity.sha256)?, source: identity.source })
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
            seal: optional(&revision.seal)?,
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
            earlier: model.earlier.iter().map(Into::into).collect(),
            history: model.history.clone(),
            links: model.links.iter().map(|(name, pin)| (name.clone(), pin.to_string())).collect(),
            needs: model.needs.iter().map(|(pin, need)| (pin.to_string(), *need == Need::Awaited)).collect(),
            namespaces: model.namespaces.iter().map(ToString::to_string).collect(),
            tenant: model.tenant.clone(),
            problem: model.problem.as_ref().map(Into::into),
            retry_token: model.retry_token.clone(),
            writing: model.writing.as_ref().map(|Writing { pin, staging }| fleet::Writing {
                pin: pin.to_string(),
                run: staging.as_ref().map(|it| it.run.to_string()).unwrap_or_default(),
                most_bytes: staging.as_ref().and_then(|it| it.most_bytes),
                is_written: staging.as_ref().is_some_and(|it| it.is_written),
            }),
        }
    }
}

impl TryFrom<fleet::Assignment> for Assignment {
    type Error = Problem;

    fn try_from(model: fleet::Assignment) -> Result<Self> {
        let link = |(name, pin): (String, String)| {
            let is_one_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') && !name.is_empty();
            is_one_name.then_some(()).ok_or_else(|| Problem::invalid("a link's name is malformed"))?;
            Ok((name, pin.parse()?))
        };
        let need = |(pin, is_awaited): (String, _)| {
            Ok((pin.parse()?, if is_awaited { Need::Awaited } else { Need::Prefetch }))
        };
        let writing = |fleet::Writing { pin, run, most_bytes, is_written }| {
            let staging = optional(&run)?.map(|run| Staging { run, most_bytes, is_written });
            Ok::<_, Problem>(Writing { pin: pin.parse()?, staging })
        };
        Ok(Self {
            writing: model.writing.map(writing).transpose()?,
            key: ModelKey::parse(&model.namespace, &model.name)?,
            identity: model.identity.unwrap_or_default().try_into()?,
            revisions: all(model.revisions)?,
            earlier: all(model.earlier)?,
            history: model.history,
            links: model.links.into_iter().map(link).collect::<Result<_>>()?,
            needs: model.needs.into_iter().map(need).collect::<Result<_>>()?,
            namespaces: all(model.namespaces)?,
            tenant: model.tenant,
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

impl From<InUse> for fleet::InUse {
    fn from(in_use: InUse) -> Self {
        let mounts = |(key, Mounts { names, current_since }): (ModelKey, _)| fleet::Mounts {
            namespace: key.namespace.into(),
            name: key.name.into(),
            names: names.into_iter().collect(),
            current_since,
        };
        Self { models: in_use.into_iter().map(mounts).collect() }
    }
}

impl fleet::InUse {
    pub fn parse(self) -> Result<InUse> {
        let mounts = |fleet::Mounts { namespace, name, names, current_since }| {
            Ok((ModelKey::parse(&namespace, &name)?, Mounts { names: names.into_iter().collect(), current_since }))
        };
        self.models.into_iter().map(mounts).collect()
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
            origin_bytes: copy.traffic.origin_bytes,
            peer_bytes: copy.traffic.peer_bytes,
            is_fallback: copy.is_fallback,
            run: copy.run.clone().map(String::from).unwrap_or_default(),
            ready_since: copy.ready_since,
            shares_done: copy.fetch.iter().flat_map(|fetch| fetch.shares_done.clone()).collect(),
            unusable_peers: copy.fetch.iter().flat_map(|fetch| &fetch.unusable).map(ToString::to_string).collect(),
            slow_peers: copy.fetch.iter().flat_map(|fetch| &fetch.slow).map(ToString::to_string).collect(),
        });
        let Capacity { total_bytes, free_bytes, cached_bytes, is_on_root_disk } = report.capacity;
        Self { total_bytes, free_bytes, cached_bytes, is_on_root_disk, copies: copies.collect(), ..Self::default() }
    }
}

impl fleet::ConnectRequest {
    /// `sent` is the last report on this stream.
    pub fn after(sent: Option<&NodeReport>, report: &NodeReport) -> Self {
        match sent.and_then(|sent| report.changes_since(sent)) {
            Some(changes) => Self { is_partial: true, ..(&changes).into() },
            None => report.into(),
        }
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
        let fetch = FetchReport {
            shares_done: copy.shares_done.into_iter().take(MAX_SHARES).collect(),
            unusable: all(copy.unusable_peers)?,
            slow: all(copy.slow_peers)?,
        };
        Ok(Self {
            traffic: Traffic { origin_bytes: copy.origin_bytes, peer_bytes: copy.peer_bytes },
            is_fallback: copy.is_fallback,
            run: optional(&copy.run)?,
            ready_since: copy.ready_since,
            fetch: Some(fetch).filter(|fetch| !fetch.shares_done.is_empty()),
            ..Self::new(key, pin, state, copy.bytes_done, copy.bytes_total)
        })
    }
}

impl TryFrom<fleet::ConnectRequest> for NodeReport {
    type Error = Problem;

    fn try_from(report: fleet::ConnectRequest) -> Result<Self> {
        let fleet::ConnectRequest { total_bytes, free_bytes, cached_bytes, is_on_root_disk, .. } = report;
        let capacity = Capacity { total_bytes, free_bytes, cached_bytes, is_on_root_disk };
        Ok(Self { capacity, copies: all(report.copies)? })
    }
}

impl fleet::Route {
    pub fn new(key: &ModelKey, pin: PinId, route: &Route) -> Self {
        let peer = |peer: &Peer| fleet::Peer { node: peer.node.to_string(), address: peer.address.clone() };
        let supply = |supply: &Supply| fleet::Supply {
            peers: if let Supply::Peers(peers) = supply { peers.iter().map(peer).collect() } else { Vec::new() },
            is_fallback: *supply == Supply::Fallback,
        };
        Self {
            revision: Some(fleet::RevisionRef::new(key, pin)),
            supplies: route.supplies.iter().map(supply).collect(),
            readers: route.readers.iter().map(ToString::to_string).collect(),
        }
    }

    pub fn parse(self) -> Result<((ModelKey, PinId), Route)> {
        let peer = |peer: fleet::Peer| Ok(Peer { node: peer.node.parse()?, address: peer.address });
        let supply = |supply: fleet::Supply| match (supply.peers.is_empty(), supply.is_fallback) {
            (true, false) => Ok(Supply::Origin),
            (true, true) => Ok(Supply::Fallback),
            (false, _) => supply.peers.into_iter().map(peer).collect::<Result<_>>().map(Supply::Peers),
        };
        let supplies = self.supplies.into_iter().map(supply).collect::<Result<_>>()?;
        Ok((fleet::RevisionRef::parse(self.revision)?, Route { supplies, readers: all(self.readers)? }))
    }
}

impl From<(String, Duration)> for fleet::Pause {
    fn from((origin, time): (String, Duration)) -> Self {
        Self { origin, milliseconds: time.as_millis() as u64 }
    }
}
