//! Converts routes, and the pauses of origins that throttle.

use std::time::Duration;

use modelcache_manifest::{ModelKey, Peer, PinId, Result, Route, Supply};

use super::convert_all;
use crate::fleet;

impl fleet::Route {
    pub fn new(key: &ModelKey, pin: PinId, route: &Route) -> Self {
        Self {
            revision: Some(fleet::RevisionRef::new(key, pin)),
            supplies: route.supplies.iter().map(encode_supply).collect(),
            readers: route.readers.iter().map(ToString::to_string).collect(),
        }
    }

    /// Returns the revision that the route is for, and the route.
    pub fn parse(self) -> Result<((ModelKey, PinId), Route)> {
        let supplies = self
            .supplies
            .into_iter()
            .map(parse_supply)
            .collect::<Result<_>>()?;
        let revision = fleet::RevisionRef::parse(self.revision)?;
        let readers = convert_all(self.readers)?;
        Ok((revision, Route { supplies, readers }))
    }
}

fn encode_supply(supply: &Supply) -> fleet::Supply {
    let peers = match supply {
        Supply::Peers(peers) => peers.iter().map(encode_peer).collect(),
        Supply::Origin | Supply::Fallback => Vec::new(),
    };
    fleet::Supply {
        peers,
        is_fallback: *supply == Supply::Fallback,
    }
}

fn parse_supply(supply: fleet::Supply) -> Result<Supply> {
    if !supply.peers.is_empty() {
        let peers = supply
            .peers
            .into_iter()
            .map(parse_peer)
            .collect::<Result<_>>()?;
        Ok(Supply::Peers(peers))
    } else if supply.is_fallback {
        Ok(Supply::Fallback)
    } else {
        Ok(Supply::Origin)
    }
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
