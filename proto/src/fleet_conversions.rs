//! What arrives over the wire is checked like any other input: names become folders.
//!
//! One stream carries the models of many tenants. So a bad item is skipped and reported, and never fails its message.

use std::{fmt::Display, time::Duration};

use modelcache_manifest::{
    Assignment, Capacity, Desired, Error, FetchReport, Identity, InUse, MAX_SHARES, ModelKey,
    Mounts, Need, NodeReport, Peer, PinId, Reason, ReplicaReport, ReplicaState, Result, Revision,
    Route, Selection, Staging, Supply, Traffic, Verification, Warning, WarningReason, Writing,
    link, quoted,
};

use crate::fleet;

fn all<A, B: TryFrom<A, Error = Error>, C: FromIterator<B> + IntoIterator<Item = B>>(
    items: Vec<A>,
) -> Result<C> {
    items.into_iter().map(B::try_from).collect()
}

/// Why each item of a message was skipped.
#[derive(Debug, Default)]
pub struct Skipped(pub Vec<Error>);

impl Skipped {
    /// `None` if the item is bad.
    pub fn unless_bad<T>(&mut self, item: impl Display, parsed: Result<T>) -> Option<T> {
        parsed.map_err(|error| self.0.push(error.about(item))).ok()
    }
}

fn optional<T: std::str::FromStr<Err = Error>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

impl fleet::RevisionRef {
    pub fn new(key: &ModelKey, pin: PinId) -> Self {
        Self {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            pin: pin.to_string(),
        }
    }

    pub fn parse(reference: Option<Self>) -> Result<(ModelKey, PinId)> {
        let Self {
            namespace,
            name,
            pin,
        } = reference.unwrap_or_default();
        Ok((ModelKey::parse(&namespace, &name)?, pin.parse()?))
    }
}

impl From<&Error> for fleet::Problem {
    fn from(error: &Error) -> Self {
        Self {
            reason: error.reason.to_string(),
            message: error.message.clone(),
            concerns_credentials: error.concerns_credentials,
        }
    }
}

impl From<fleet::Problem> for Error {
    fn from(error: fleet::Problem) -> Self {
        let mut parsed = Self::new(Reason::named(&error.reason), error.message);
        // Release 0.1.0 does not set the field.
        parsed.concerns_credentials |= error.concerns_credentials;
        parsed
    }
}

impl From<&Vec<Warning>> for fleet::Warnings {
    fn from(warnings: &Vec<Warning>) -> Self {
        let item = |it: &Warning| fleet::Problem {
            reason: it.reason.to_string(),
            message: it.message.clone(),
            concerns_credentials: false,
        };
        Self {
            items: warnings.iter().map(item).collect(),
        }
    }
}

impl From<fleet::Warnings> for Vec<Warning> {
    fn from(warnings: fleet::Warnings) -> Self {
        Warning::condense(
            warnings
                .items
                .into_iter()
                .map(|it| Warning::new(WarningReason::named(&it.reason), it.message)),
        )
    }
}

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
            sha256: optional(&identity.sha256)?,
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
        Ok(Self {
            pin: revision.pin.parse()?,
            seal: optional(&revision.seal)?,
            identity: revision.identity.unwrap_or_default().try_into()?,
            commit: Some(revision.commit).filter(|commit| !commit.is_empty()),
            bytes: revision.bytes,
            files: revision.files,
            verification: if revision.verified {
                Verification::Verified
            } else {
                Verification::Recorded
            },
            checksums: Default::default(),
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
            links: model
                .links
                .iter()
                .map(|(name, pin)| (name.clone(), pin.to_string()))
                .collect(),
            needs: model
                .needs
                .iter()
                .map(|(pin, need)| (pin.to_string(), *need == Need::Awaited))
                .collect(),
            namespaces: model.namespaces.iter().map(ToString::to_string).collect(),
            tenant: model.tenant.clone(),
            problem: model.error.as_ref().map(Into::into),
            retry_token: model.retry_token.clone(),
            is_frozen: model.is_frozen,
            writing: model
                .writing
                .as_ref()
                .map(|Writing { pin, staging }| fleet::Writing {
                    pin: pin.to_string(),
                    run: staging
                        .as_ref()
                        .map(|it| it.run.to_string())
                        .unwrap_or_default(),
                    most_bytes: staging.as_ref().and_then(|it| it.most_bytes),
                    is_written: staging.as_ref().is_some_and(|it| it.is_written),
                }),
        }
    }
}

fn parse_link(name: &str, pin: &str) -> Result<(String, PinId)> {
    if !link::is_safe(name) {
        return Err(Error::invalid(
            "it is no plain file name; mend the subPath of the pod that mounts it",
        ));
    }
    Ok((name.into(), pin.parse()?))
}

fn parse_need((pin, is_awaited): (&String, &bool)) -> Result<(PinId, Need)> {
    Ok((
        pin.parse()?,
        if *is_awaited {
            Need::Awaited
        } else {
            Need::Prefetch
        },
    ))
}

impl fleet::Assignment {
    /// A bad link is left out. Any other flaw freezes the assignment, and with a bad name there is none.
    fn parse(self, skipped: &mut Skipped) -> Option<Assignment> {
        let key = skipped.unless_bad(
            "an assignment",
            ModelKey::parse(&self.namespace, &self.name),
        )?;
        let links = self.links.iter().filter_map(|(name, pin)| {
            skipped.unless_bad(
                format_args!("the link {} of {key}", quoted(name)),
                parse_link(name, pin),
            )
        });
        let links = links.collect();
        match self.parse_whole(key.clone()) {
            Ok(model) => Some(Assignment { links, ..model }),
            Err(flaw) => {
                let remedy = "run the same release on the daemon as on the control plane";
                let message = format!("the daemon cannot read its assignment ({flaw}); {remedy}");
                let error = Error::new(Reason::AssignmentUnreadable, message);
                skipped.0.push(error.clone().about(&key));
                Some(self.frozen(key, error))
            }
        }
    }

    /// Without its links.
    fn parse_whole(&self, key: ModelKey) -> Result<Assignment> {
        let writing = |fleet::Writing {
                           pin,
                           run,
                           most_bytes,
                           is_written,
                       }| {
            let staging = optional(&run)?.map(|run| Staging {
                run,
                most_bytes,
                is_written,
            });
            Ok::<_, Error>(Writing {
                pin: pin.parse()?,
                staging,
            })
        };
        Ok(Assignment {
            key,
            identity: self.identity.clone().unwrap_or_default().try_into()?,
            revisions: all(self.revisions.clone())?,
            earlier: all(self.earlier.clone())?,
            history: self.history.clone(),
            links: Default::default(),
            needs: self.needs.iter().map(parse_need).collect::<Result<_>>()?,
            namespaces: all(self.namespaces.clone())?,
            tenant: self.tenant.clone(),
            error: self.problem.clone().map(Into::into),
            retry_token: self.retry_token.clone(),
            writing: self.writing.clone().map(writing).transpose()?,
            is_frozen: self.is_frozen,
        })
    }

    fn frozen(self, key: ModelKey, error: Error) -> Assignment {
        let pins = self
            .revisions
            .iter()
            .chain(&self.earlier)
            .filter_map(|it| it.pin.parse::<PinId>().ok());
        Assignment {
            key,
            identity: self
                .identity
                .unwrap_or_default()
                .try_into()
                .unwrap_or_else(|_| Identity::malformed()),
            revisions: Vec::new(),
            earlier: Vec::new(),
            history: pins.map(|pin| pin.revision()).chain(self.history).collect(),
            links: Default::default(),
            needs: self.needs.iter().flat_map(parse_need).collect(),
            namespaces: self
                .namespaces
                .iter()
                .flat_map(|name| name.parse())
                .collect(),
            tenant: self.tenant,
            error: Some(error),
            retry_token: self.retry_token,
            writing: None,
            is_frozen: true,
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
    pub fn desired(self, skipped: &mut Skipped) -> Desired {
        Desired {
            epoch: self.epoch,
            models: self
                .models
                .into_iter()
                .filter_map(|it| it.parse(skipped))
                .collect(),
        }
    }
}

impl From<InUse> for fleet::InUse {
    fn from(in_use: InUse) -> Self {
        let mounts = |(
            key,
            Mounts {
                names,
                current_since,
            },
        ): (ModelKey, _)| fleet::Mounts {
            namespace: key.namespace.into(),
            name: key.name.into(),
            names: names.into_iter().collect(),
            current_since,
        };
        Self {
            models: in_use.into_iter().map(mounts).collect(),
        }
    }
}

impl fleet::InUse {
    /// All or nothing, since a model that is left out would count as not in use.
    pub fn parse(self) -> Result<InUse> {
        let mounts = |fleet::Mounts {
                          namespace,
                          name,
                          names,
                          current_since,
                      }| {
            Ok((
                ModelKey::parse(&namespace, &name)?,
                Mounts {
                    names: names.into_iter().collect(),
                    current_since,
                },
            ))
        };
        self.models.into_iter().map(mounts).collect()
    }
}

impl From<&NodeReport> for fleet::ConnectRequest {
    fn from(report: &NodeReport) -> Self {
        let copies = report.copies.iter().map(|copy| fleet::Copy {
            revision: Some(fleet::RevisionRef::new(&copy.key, copy.pin)),
            state: copy.state.as_str().into(),
            problem: copy.state.error().map(Into::into),
            bytes_done: copy.bytes_done,
            bytes_total: copy.bytes_total,
            origin_bytes: copy.traffic.origin_bytes,
            peer_bytes: copy.traffic.peer_bytes,
            is_fallback: copy.is_fallback,
            run: copy.run.clone().map(String::from).unwrap_or_default(),
            ready_since: copy.ready_since,
            warnings: copy.warnings.as_ref().map(Into::into),
            shares_done: copy
                .fetch
                .iter()
                .flat_map(|fetch| fetch.shares_done.clone())
                .collect(),
            unusable_peers: copy
                .fetch
                .iter()
                .flat_map(|fetch| &fetch.unusable)
                .map(ToString::to_string)
                .collect(),
            slow_peers: copy
                .fetch
                .iter()
                .flat_map(|fetch| &fetch.slow)
                .map(ToString::to_string)
                .collect(),
        });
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
            copies: copies.collect(),
            ..Self::default()
        }
    }
}

impl fleet::ConnectRequest {
    /// `sent` is the last report on this stream.
    pub fn after(sent: Option<&NodeReport>, report: &NodeReport) -> Self {
        match sent.and_then(|sent| report.changes_since(sent)) {
            Some(changes) => Self {
                is_partial: true,
                ..(&changes).into()
            },
            None => report.into(),
        }
    }
}

impl TryFrom<fleet::Copy> for ReplicaReport {
    type Error = Error;

    fn try_from(copy: fleet::Copy) -> Result<Self> {
        let (key, pin) = fleet::RevisionRef::parse(copy.revision)?;
        let state = match (copy.state.as_str(), copy.problem) {
            (_, Some(error)) => ReplicaState::Failed(error.into()),
            ("Ready", _) => ReplicaState::Ready,
            ("Fetching", _) => ReplicaState::Fetching,
            _ => ReplicaState::Queued,
        };
        let fetch = FetchReport {
            shares_done: copy.shares_done.into_iter().take(MAX_SHARES).collect(),
            unusable: all(copy.unusable_peers)?,
            slow: all(copy.slow_peers)?,
        };
        Ok(Self {
            traffic: Traffic {
                origin_bytes: copy.origin_bytes,
                peer_bytes: copy.peer_bytes,
            },
            is_fallback: copy.is_fallback,
            run: optional(&copy.run)?,
            ready_since: copy.ready_since,
            warnings: copy.warnings.map(Into::into),
            fetch: Some(fetch).filter(|fetch| !fetch.shares_done.is_empty()),
            ..Self::new(key, pin, state, copy.bytes_done, copy.bytes_total)
        })
    }
}

impl fleet::ConnectRequest {
    pub fn report(self, skipped: &mut Skipped) -> NodeReport {
        let Self {
            total_bytes,
            free_bytes,
            cached_bytes,
            is_on_root_disk,
            copies,
            ..
        } = self;
        NodeReport {
            capacity: Capacity {
                total_bytes,
                free_bytes,
                cached_bytes,
                is_on_root_disk,
            },
            copies: copies
                .into_iter()
                .filter_map(|copy| skipped.unless_bad("a copy", copy.try_into()))
                .collect(),
        }
    }
}

impl fleet::Route {
    pub fn new(key: &ModelKey, pin: PinId, route: &Route) -> Self {
        let peer = |peer: &Peer| fleet::Peer {
            node: peer.node.to_string(),
            address: peer.address.clone(),
        };
        let supply = |supply: &Supply| fleet::Supply {
            peers: if let Supply::Peers(peers) = supply {
                peers.iter().map(peer).collect()
            } else {
                Vec::new()
            },
            is_fallback: *supply == Supply::Fallback,
        };
        Self {
            revision: Some(fleet::RevisionRef::new(key, pin)),
            supplies: route.supplies.iter().map(supply).collect(),
            readers: route.readers.iter().map(ToString::to_string).collect(),
        }
    }

    pub fn parse(self) -> Result<((ModelKey, PinId), Route)> {
        let peer = |peer: fleet::Peer| {
            Ok(Peer {
                node: peer.node.parse()?,
                address: peer.address,
            })
        };
        let supply = |supply: fleet::Supply| match (supply.peers.is_empty(), supply.is_fallback) {
            (true, false) => Ok(Supply::Origin),
            (true, true) => Ok(Supply::Fallback),
            (false, _) => supply
                .peers
                .into_iter()
                .map(peer)
                .collect::<Result<_>>()
                .map(Supply::Peers),
        };
        let supplies = self
            .supplies
            .into_iter()
            .map(supply)
            .collect::<Result<_>>()?;
        Ok((
            fleet::RevisionRef::parse(self.revision)?,
            Route {
                supplies,
                readers: all(self.readers)?,
            },
        ))
    }
}

impl From<(String, Duration)> for fleet::Pause {
    fn from((origin, time): (String, Duration)) -> Self {
        Self {
            origin,
            milliseconds: time.as_millis() as u64,
        }
    }
}
