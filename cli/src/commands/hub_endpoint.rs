//! Sets up and runs the Hub endpoint of `serve` and `daemon`.

use std::net::{IpAddr, SocketAddr};

use modelcache_daemon::{HubSettings, Node};
use modelcache_manifest::{Error, Result};
use modelcache_origin::Origins;
use modelcache_transport::Listener;
use tokio_util::sync::CancellationToken;
use url::{Host, Url};

use crate::{
    args::{AccessArgs, HubArgs},
    wiring,
};

const FLAG: &str = "--hub-listen";

/// It is empty without that flag.
#[derive(Default)]
pub struct HubEndpoint(Option<(Listener, HubSettings)>);

impl HubEndpoint {
    pub async fn in_pod(args: &HubArgs, origins: &Origins) -> Result<Self> {
        match args.hub_listen {
            Some(address) => Self::on(wiring::bind_in_pod(address, FLAG).await?, args, origins),
            None => Ok(Self::default()),
        }
    }

    pub async fn standalone(
        args: &HubArgs,
        origins: &Origins,
        access: &AccessArgs,
    ) -> Result<Self> {
        let Some(address) = args.hub_listen else {
            return Ok(Self::default());
        };
        if !address.ip().is_loopback() && !access.insecure {
            return Err(Error::invalid(format!(
                "other machines can reach {address}, and the Hub endpoint has no TLS for their \
                 tokens; give {FLAG} a loopback address, or accept the risk with --insecure"
            )));
        }
        Self::on(Listener::bind(address, FLAG).await?, args, origins)
    }

    fn on(listener: Listener, args: &HubArgs, origins: &Origins) -> Result<Self> {
        let upstream = origins.mirror_of(wiring::hub_endpoint())?;
        if leads_to(upstream.endpoint(), listener.address()) {
            return Err(Error::invalid(format!(
                "HF_ENDPOINT is the address of {FLAG}, so the endpoint would ask itself; set that \
                 variable only for clients"
            )));
        }
        let settings = HubSettings {
            upstream,
            limit: args.hub_limit,
            refresh_after: args.hub_refresh_after,
            token_grace: args.hub_token_grace,
        };
        Ok(Self(Some((listener, settings))))
    }

    pub fn settings(&self) -> Option<HubSettings> {
        self.0.as_ref().map(|(_, settings)| settings.clone())
    }

    pub async fn serve(self, node: &Node, stop: CancellationToken) {
        if let Some(((listener, _), handler)) = self.0.zip(node.hub_endpoint()) {
            tracing::info!("the Hub endpoint is at http://{}", listener.address());
            listener.serve_files(handler, stop).await;
        }
    }
}

/// Other names than `localhost` are not looked up.
fn leads_to(url: &Url, listening: SocketAddr) -> bool {
    let ip: IpAddr = match url.host() {
        Some(Host::Domain("localhost")) => [127, 0, 0, 1].into(),
        Some(Host::Ipv4(ip)) => ip.into(),
        Some(Host::Ipv6(ip)) => ip.into(),
        _ => return false,
    };
    let is_same_host =
        listening.ip() == ip || (listening.ip().is_unspecified() && ip.is_loopback());
    is_same_host && url.port_or_known_default() == Some(listening.port())
}
