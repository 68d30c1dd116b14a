//! Converts routes, and the pauses of origins that throttle.

use std::time::Duration;

use modelcache_manifest::{Loan, ModelKey, NodeName, Peer, PeerSet, PinId, Result, Route, Supply};

use super::convert_all;
use crate::fleet;

impl fleet::Route {
    pub fn new(key: &ModelKey, pin: PinId, route: &Route) -> Self {
        Self {
            revision: Some(fleet::RevisionRef::new(key, pin)),
            supplies: route.supplies.iter().map(Into::into).collect(),
            readers: route.readers.iter().map(ToString::to_string).collect(),
            loans: route.loans.iter().map(encode_loan).collect(),
            borrowers: route.borrowers.iter().map(encode_borrower).collect(),
            is_awaited: route.is_awaited,
        }
    }

    /// Returns the revision that the route is for, and the route.
    pub fn parse(self) -> Result<((ModelKey, PinId), Route)> {
        let supplies = self.supplies.into_iter().map(fleet::Supply::parse);
        let loans = self.loans.into_iter().map(parse_loan);
        let borrowers = self.borrowers.into_iter().map(parse_borrower);
        let route = Route {
            supplies: supplies.collect::<Result<_>>()?,
            readers: convert_all(self.readers)?,
            loans: loans.collect::<Result<_>>()?,
            borrowers: borrowers.collect::<Result<_>>()?,
            is_awaited: self.is_awaited,
        };
        Ok((fleet::RevisionRef::parse(self.revision)?, route))
    }
}

impl From<&Supply> for fleet::Supply {
    fn from(supply: &Supply) -> Self {
        match supply {
            Supply::Peers(PeerSet { parents, spares }) => Self {
                peers: parents.iter().chain(spares).map(encode_peer).collect(),
                extra_parents: parents.len().saturating_sub(1) as u32,
                is_fallback: false,
            },
            Supply::Origin | Supply::Fallback => Self {
                is_fallback: *supply == Supply::Fallback,
                ..Default::default()
            },
        }
    }
}

impl fleet::Supply {
    pub fn parse(self) -> Result<Supply> {
        if !self.peers.is_empty() {
            let peers = self.peers.into_iter().map(parse_peer);
            let mut parents: Vec<_> = peers.collect::<Result<_>>()?;
            let spares = parents.split_off(parents.len().min(1 + self.extra_parents as usize));
            Ok(Supply::Peers(PeerSet { parents, spares }))
        } else if self.is_fallback {
            Ok(Supply::Fallback)
        } else {
            Ok(Supply::Origin)
        }
    }
}

fn encode_loan(loan: &Loan) -> fleet::Loan {
    fleet::Loan {
        file: loan.file as u32,
        lender: Some(encode_peer(&loan.lender)),
        revision: Some(fleet::RevisionRef::new(&loan.model, loan.pin)),
        lent_file: loan.lent_file as u32,
    }
}

fn parse_loan(loan: fleet::Loan) -> Result<Loan> {
    let (model, pin) = fleet::RevisionRef::parse(loan.revision)?;
    Ok(Loan {
        file: loan.file as usize,
        lender: parse_peer(loan.lender.unwrap_or_default())?,
        model,
        pin,
        lent_file: loan.lent_file as usize,
    })
}

fn encode_borrower((node, file): &(NodeName, usize)) -> fleet::Borrower {
    fleet::Borrower {
        node: node.to_string(),
        file: *file as u32,
    }
}

fn parse_borrower(borrower: fleet::Borrower) -> Result<(NodeName, usize)> {
    Ok((borrower.node.parse()?, borrower.file as usize))
}

fn encode_peer(peer: &Peer) -> fleet::Peer {
    fleet::Peer {
        node: peer.node.to_string(),
        address: peer.address.clone(),
    }
}

fn parse_peer(peer: fleet::Peer) -> Result<Peer> {
    Ok(Peer {
        node: peer.node.parse()?,
        address: peer.address,
    })
}

impl From<(String, Duration)> for fleet::Pause {
    fn from((origin, duration): (String, Duration)) -> Self {
        Self {
            origin,
            milliseconds: duration.as_millis() as u64,
        }
    }
}
