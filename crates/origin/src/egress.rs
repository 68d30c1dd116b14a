//! Which hosts may be called. In a cluster a tenant chooses the source, and the call comes from our pod.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use modelcache_manifest::{Error, Reason, Result, quoted};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

/// Where clouds hand out a machine's own keys, outside the link-local ranges: Alibaba, Azure, AWS and Google.
const METADATA_V4: [Ipv4Addr; 2] = [
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
];
const METADATA_V6_PREFIXES: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];

#[derive(Clone, Debug, Default)]
pub struct EgressPolicy {
    pub denies_local: bool,
    /// Empty means any.
    pub allowed: Vec<HostPattern>,
}

/// `host`, `*.domain`, and either with `:port`.
#[derive(Clone, Debug)]
pub struct HostPattern {
    host: String,
    is_suffix: bool,
    port: Option<u16>,
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let place = text
            .trim()
            .trim_start_matches("https://")
            .trim_start_matches("http://")
            .trim_end_matches('/');
        let (is_suffix, place) = place
            .strip_prefix("*.")
            .map_or((false, place), |rest| (true, rest));
        let (host, port) = place
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))))
            .unwrap_or((place, None));
        let malformed = || {
            Error::invalid(format!(
                "{} is not a host; write it like hf.co, *.hf.co or minio:9000",
                quoted(text)
            ))
        };
        let host = Host::parse(host.trim_end_matches('.'))
            .ok()
            .filter(|_| !host.contains('*'))
            .ok_or_else(malformed)?;
        Ok(Self {
            host: host.to_string(),
            is_suffix,
            port,
        })
    }
}

impl HostPattern {
    fn matches(&self, url: &Url) -> bool {
        let rest = url
            .host_str()
            .and_then(|host| host.trim_end_matches('.').strip_suffix(&self.host));
        rest.is_some_and(|rest| {
            if self.is_suffix {
                rest.ends_with('.')
            } else {
                rest.is_empty()
            }
        }) && self
            .port
            .is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

fn is_local(address: IpAddr) -> bool {
    let carried = |it: Ipv6Addr| match it.segments() {
        // NAT64 carries an IPv4 address, as the mapped and compatible forms do. `::1` and `::` end up in 0.0.0.0/8.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => Some(Ipv4Addr::from_bits(it.to_bits() as u32)),
        _ => it.to_ipv4(),
    };
    match address {
        IpAddr::V4(it) => {
            it.is_loopback()
                || it.is_link_local()
                || it.octets()[0] == 0
                || METADATA_V4.contains(&it)
        }
        IpAddr::V6(it) => {
            carried(it).is_some_and(|it| is_local(it.into()))
                || it.is_unicast_link_local()
                || METADATA_V6_PREFIXES
                    .iter()
                    .any(|prefix| it.segments().starts_with(prefix))
        }
    }
}

fn local(host: &str) -> Error {
    let remedy = "give an address that other machines reach too";
    Error::new(
        Reason::OriginForbidden,
        format!(
            "{host} is a loopback or link-local address, which no source may use here; {remedy}"
        ),
    )
}

impl EgressPolicy {
    /// Called for each request, so for each redirect too.
    pub(crate) fn check(&self, url: &Url) -> Result<()> {
        let host = crate::http::host(url);
        if !self.allowed.is_empty() && !self.allowed.iter().any(|pattern| pattern.matches(url)) {
            let message = format!(
                "{host} is not among the allowed origins; an admin can add it to origins.allowed, or --allowed-origins"
            );
            return Err(Error::new(Reason::OriginForbidden, message));
        }
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => is_local(address.into()),
            Some(Host::Ipv6(address)) => is_local(address.into()),
            Some(Host::Domain(name)) => {
                name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
            }
            None => true,
        };
        if self.denies_local && is_local {
            Err(local(&host))
        } else {
            Ok(())
        }
    }
}

pub(crate) async fn public_addresses(
    name: &str,
) -> Result<Addrs, Box<dyn std::error::Error + Send + Sync>> {
    let found: Vec<_> = tokio::net::lookup_host((name, 0)).await?.collect();
    if found.iter().any(|address| is_local(address.ip())) {
        Err(local(name).into())
    } else {
        Ok(Box::new(found.into_iter()))
    }
}

/// The connection goes to the very addresses that were checked, so a name cannot change its mind in between.
pub(crate) struct PublicNames;

impl Resolve for PublicNames {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move { public_addresses(name.as_str()).await })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(egress: &EgressPolicy, place: &str) -> bool {
        egress
            .check(&format!("https://{place}/f").parse().unwrap())
            .is_ok()
    }

    #[test]
    fn no_spelling_of_a_local_address_passes() {
        let egress = EgressPolicy {
            denies_local: true,
            allowed: Vec::new(),
        };
        for place in [
            "127.0.0.1",
            "127.9.9.9:80",
            "0.0.0.0",
            "0x7f.1",
            "2130706433",
            "0177.0.0.1",
            "169.254.169.254",
            "169.254.170.2",
            "100.100.100.200",
            "168.63.129.16",
            "[::1]",
            "[::]",
            "[::ffff:169.254.169.254]",
            "[64:ff9b::7f00:1]",
            "[fe80::1]",
            "[fd00:ec2::254]",
            "[fd20:ce::254]",
            "localhost",
            "LOCALHOST.",
            "a.localhost",
            "me@127.0.0.1",
        ] {
            assert!(
                !passes(&egress, place) && passes(&EgressPolicy::default(), place),
                "{place}"
            );
        }
        assert!(
            [
                "10.0.0.1",
                "192.168.1.1",
                "[fd00::1]",
                "[2001:db8::1]",
                "minio.default.svc"
            ]
            .iter()
            .all(|it| passes(&egress, it))
        );
    }

    #[test]
    fn a_list_allows_its_hosts_and_none_that_only_look_like_them() {
        let allowed = ["https://HF.co/", "*.cdn.hf.co", "minio:9000", "[fd00::1]"]
            .map(|it| it.parse().unwrap())
            .into();
        let egress = EgressPolicy {
            denies_local: false,
            allowed,
        };
        assert!(
            [
                "hf.co",
                "hf.co.:8443",
                "a.b.cdn.hf.co",
                "minio:9000",
                "[fd00::1]:1"
            ]
            .iter()
            .all(|it| passes(&egress, it))
        );
        assert!(
            ![
                "xhf.co",
                "a.hf.co",
                "hf.co.evil.com",
                "hf.co@evil.com",
                "cdn.hf.co",
                "minio"
            ]
            .iter()
            .any(|it| passes(&egress, it))
        );
        assert!(
            ["", "*", "a*.b", "a/b"]
                .iter()
                .all(|it| it.parse::<HostPattern>().is_err())
        );
    }
}
