//! Converts the report that a daemon sends: its disk space, and its replicas.

use modelcache_manifest::{
    Capacity, Damage, Error, FetchReport, MAX_SHARES, NodeReport, ReplicaReport, ReplicaState,
    Result, Traffic, Warning, WarningReason,
};

use super::{Skipped, convert_all, parse_optional};
use crate::fleet;

impl From<&Vec<Warning>> for fleet::Warnings {
    fn from(warnings: &Vec<Warning>) -> Self {
        let items = warnings
            .iter()
            .map(|warning| fleet::Problem {
                reason: warning.reason.to_string(),
                message: warning.message.clone(),
                concerns_credentials: false,
            })
            .collect();
        Self { items }
    }
}

impl From<fleet::Warnings> for Vec<Warning> {
    fn from(warnings: fleet::Warnings) -> Self {
        let parsed = warnings
            .items
            .into_iter()
            .map(|item| Warning::new(WarningReason::named(&item.reason), item.message));
        Warning::condense(parsed)
    }
}

fn encode_replica(replica: &ReplicaReport) -> fleet::Copy {
    let no_fetch = FetchReport::default();
    let fetch = replica.fetch.as_deref().unwrap_or(&no_fetch);
    fleet::Copy {
        revision: Some(fleet::RevisionRef::new(&replica.key, replica.pin)),
        state: replica.state.as_str().into(),
        problem: replica.state.error().map(Into::into),
        bytes_done: replica.bytes_done,
        bytes_total: replica.bytes_total,
        origin_bytes: replica.traffic.origin_bytes,
        peer_bytes: replica.traffic.peer_bytes,
        is_fallback: replica.is_fallback,
        run: replica.run.clone().map(String::from).unwrap_or_default(),
        ready_since: replica.ready_since,
        warnings: replica.warnings.as_ref().map(Into::into),
        damage: replica.damage.as_ref().map(|damage| fleet::Damage {
            found_at: damage.found_at,
            first_file: damage.first_file.to_string(),
            files: damage.files,
        }),
        shares_done: fetch.shares_done.clone(),
        shares_left: fetch.shares_left.clone(),
        peer_rates: fetch
            .peer_rates
            .iter()
            .map(|(node, rate)| (node.to_string(), *rate))
            .collect(),
        is_awaited: fetch.is_awaited,
        is_yielding: fetch.is_yielding,
        unusable_peers: fetch.unusable.iter().map(ToString::to_string).collect(),
        slow_peers: fetch.slow.iter().map(ToString::to_string).collect(),
    }
}

fn parse_damage(damage: fleet::Damage) -> Result<Box<Damage>> {
    Ok(Box::new(Damage {
        found_at: damage.found_at,
        first_file: damage.first_file.parse()?,
        files: damage.files,
    }))
}

impl TryFrom<fleet::Copy> for ReplicaReport {
    type Error = Error;

    fn try_from(replica: fleet::Copy) -> Result<Self> {
        let (key, pin) = fleet::RevisionRef::parse(replica.revision)?;
        let state = match (replica.state.as_str(), replica.problem) {
            (_, Some(problem)) => ReplicaState::Failed(problem.into()),
            ("Ready", _) => ReplicaState::Ready,
            ("Fetching", _) => ReplicaState::Fetching,
            _ => ReplicaState::Queued,
        };
        let fetch = FetchReport {
            shares_done: replica.shares_done.into_iter().take(MAX_SHARES).collect(),
            shares_left: replica.shares_left.into_iter().take(MAX_SHARES).collect(),
            peer_rates: replica
                .peer_rates
                .into_iter()
                .map(|(node, rate)| Ok((node.parse()?, rate)))
                .collect::<Result<_>>()?,
            is_awaited: replica.is_awaited,
            is_yielding: replica.is_yielding,
            unusable: convert_all(replica.unusable_peers)?,
            slow: convert_all(replica.slow_peers)?,
        };
        let is_fetching = !fetch.shares_done.is_empty();

        Ok(Self {
            traffic: Traffic {
                origin_bytes: replica.origin_bytes,
                peer_bytes: replica.peer_bytes,
            },
            is_fallback: replica.is_fallback,
            run: parse_optional(&replica.run)?,
            ready_since: replica.ready_since,
            warnings: replica.warnings.map(Into::into),
            damage: replica.damage.map(parse_damage).transpose()?,
            fetch: is_fetching.then(|| Box::new(fetch)),
            ..Self::new(key, pin, state, replica.bytes_done, replica.bytes_total)
        })
    }
}

impl From<&NodeReport> for fleet::ConnectRequest {
    fn from(report: &NodeReport) -> Self {
        let Capacity {
            total_bytes,
            free_bytes,
            cached_bytes,
            is_on_root_disk,
        } = report.capacity;
        Self {
            total_bytes,
            free_bytes,
            cached_bytes,
            is_on_root_disk,
            copies: report.replicas.iter().map(encode_replica).collect(),
            ..Self::default()
        }
    }
}

impl fleet::ConnectRequest {
    /// Builds the message that follows `sent`, the last report on this stream. It has only the
    /// changes if a partial report can express them, and otherwise the complete `report`.
    pub fn after(sent: Option<&NodeReport>, report: &NodeReport) -> Self {
        match sent.and_then(|sent| report.changes_since(sent)) {
            Some(changes) => Self {
                is_partial: true,
                ..Self::from(&changes)
            },
            None => Self::from(report),
        }
    }

    /// Parses the report, and records its bad replicas in `skipped`.
    pub fn report(self, skipped: &mut Skipped) -> NodeReport {
        let capacity = Capacity {
            total_bytes: self.total_bytes,
            free_bytes: self.free_bytes,
            cached_bytes: self.cached_bytes,
            is_on_root_disk: self.is_on_root_disk,
        };
        let copies = self
            .copies
            .into_iter()
            .filter_map(|replica| skipped.ok_or_record("a copy", ReplicaReport::try_from(replica)))
            .collect();
        NodeReport {
            capacity,
            replicas: copies,
        }
    }
}
