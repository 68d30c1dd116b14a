//! Decides which hosts may be called. This matters in a cluster, where a tenant chooses the source
//! but the request comes from our pod.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use modelcache_manifest::{Error, Reason, Result, quoted};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

/// The metadata services of Alibaba and Azure. They hand out a machine's own keys, and are outside
/// the link-local range.
const METADATA_V4: [Ipv4Addr; 2] = [
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(168, 63, 129, 16),
];
/// The metadata services of AWS and Google, which are likewise outside the link-local range.
const METADATA_V6_PREFIXES: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];

#[derive(Clone, Debug, Default)]
pub struct EgressPolicy {
    /// Whether loopback, link-local and metadata addresses are refused.
    pub denies_local: bool,
    /// The hosts that may be called. An empty list allows any host.
    pub allowed: Vec<HostPattern>,
}

/// A pattern of the form `host` or `*.domain`, with an optional `:port`.
#[derive(Clone, Debug)]
pub struct HostPattern {
    host: String,
    is_suffix: bool,
    port: Option<u16>,
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let pattern = text
            .trim()
            .trim_start_matches("https://")
            .trim_start_matches("http://")
            .trim_end_matches('/');
        let is_suffix = pattern.starts_with("*.");
        let authority = pattern.strip_prefix("*.").unwrap_or(pattern);
        let (host, port) = split_port(authority);

        match Host::parse(host.trim_end_matches('.')) {
            Ok(parsed) if !host.contains('*') => Ok(Self {
                host: parsed.to_string(),
                is_suffix,
                port,
            }),
            _ => Err(Error::invalid(format!(
                "{} is not a host; write it like hf.co, *.hf.co or minio:9000",
                quoted(text)
            ))),
        }
    }
}

fn split_port(authority: &str) -> (&str, Option<u16>) {
    if let Some((host, port)) = authority.rsplit_once(':')
        && let Ok(port) = port.parse::<u16>()
    {
        return (host, Some(port));
    }
    (authority, None)
}

impl HostPattern {
    fn matches(&self, url: &Url) -> bool {
        let prefix = url
            .host_str()
            .and_then(|host| host.trim_end_matches('.').strip_suffix(&self.host));
        let Some(prefix) = prefix else {
            return false;
        };

        let host_matches = if self.is_suffix {
            prefix.ends_with('.')
        } else {
            prefix.is_empty()
        };
        let port_matches = self
            .port
            .is_none_or(|port| url.port_or_known_default() == Some(port));
        host_matches && port_matches
    }
}

fn is_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            address.is_loopback()
                || address.is_link_local()
                || address.octets()[0] == 0
                || METADATA_V4.contains(&address)
        }
        IpAddr::V6(address) => {
            embedded_ipv4(address).is_some_and(|embedded| is_local(embedded.into()))
                || address.is_unicast_link_local()
                || METADATA_V6_PREFIXES
                    .iter()
                    .any(|prefix| address.segments().starts_with(prefix))
        }
    }
}

/// The IPv4 address inside a NAT64, mapped or compatible address. For `::1` and `::` it is in
/// 0.0.0.0/8, so they count as local too.
fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => Some(Ipv4Addr::from_bits(address.to_bits() as u32)),
        _ => address.to_ipv4(),
    }
}

fn local_address_error(host: &str) -> Error {
    let remedy = "give an address that other machines reach too";
    let message = format!(
        "{host} is a loopback or link-local address, which no source may use here; {remedy}"
    );
    Error::new(Reason::OriginForbidden, message)
}

impl EgressPolicy {
    /// Checks a URL without resolving its name. It is called for every request and every redirect.
    pub(crate) fn check(&self, url: &Url) -> Result<()> {
        let host = crate::failure::host(url);
        if !self.allowed.is_empty() && !self.allowed.iter().any(|pattern| pattern.matches(url)) {
            let message = format!(
                "{host} is not among the allowed origins; \
                 an admin can add it to origins.allowed, or --allowed-origins"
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
            return Err(local_address_error(&host));
        }
        Ok(())
    }
}

/// Resolves a name, and fails if any of its addresses is local.
pub(crate) async fn resolve_non_local(
    name: &str,
) -> Result<Addrs, Box<dyn std::error::Error + Send + Sync>> {
    let found: Vec<_> = tokio::net::lookup_host((name, 0)).await?.collect();
    if found.iter().any(|address| is_local(address.ip())) {
        Err(local_address_error(name).into())
    } else {
        Ok(Box::new(found.into_iter()))
    }
}

/// A DNS resolver that refuses local addresses. The connection goes to the addresses that were
/// checked, which defeats DNS rebinding.
pub(crate) struct NonLocalResolver;

impl Resolve for NonLocalResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move { resolve_non_local(name.as_str()).await })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(egress: &EgressPolicy, authority: &str) -> bool {
        egress
            .check(&format!("https://{authority}/f").parse().unwrap())
            .is_ok()
    }

    #[test]
    fn no_spelling_of_a_local_address_passes() {
        let egress = EgressPolicy {
            denies_local: true,
            allowed: Vec::new(),
        };
        for authority in [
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
                !passes(&egress, authority) && passes(&EgressPolicy::default(), authority),
                "{authority}"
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
            .all(|authority| passes(&egress, authority))
        );
    }

    #[test]
    fn a_list_allows_its_hosts_and_none_that_only_look_like_them() {
        let allowed = ["https://HF.co/", "*.cdn.hf.co", "minio:9000", "[fd00::1]"]
            .map(|pattern| pattern.parse().unwrap())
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
            .all(|authority| passes(&egress, authority))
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
            .any(|authority| passes(&egress, authority))
        );
        assert!(
            ["", "*", "a*.b", "a/b"]
                .iter()
                .all(|pattern| pattern.parse::<HostPattern>().is_err())
        );
    }
}
