//! Finds the namespace of the pod that calls a node's Hub endpoint, by its address.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{Api, ResourceExt, api::ListParams};
use modelcache_manifest::{NodeName, Result};

use super::ClusterAuthority;
use crate::{kubernetes::api, policy::scope::Labels};

/// A container may start a moment before the kubelet has reported its pod's address.
const ATTEMPTS: usize = 4;
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl ClusterAuthority {
    /// It is `None` unless exactly one pod of the node has that address, as its own.
    pub(super) async fn namespace_labels_at(
        &self,
        node: &NodeName,
        address: IpAddr,
    ) -> Result<Option<Labels>> {
        let mut pods = self.pods_at(node, address).await?;
        for _ in 1..ATTEMPTS {
            if pods.is_empty() {
                tokio::time::sleep(RETRY_DELAY).await;
                pods = self.pods_at(node, address).await?;
            }
        }
        let [pod] = &pods[..] else {
            return Ok(None);
        };
        if pod
            .spec
            .as_ref()
            .is_some_and(|spec| spec.host_network == Some(true))
        {
            return Ok(None);
        }
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let name = pod.namespace().unwrap_or_default();
        let found = api::call("read the namespace", namespaces.get_metadata_opt(&name)).await?;
        Ok(found.map(|namespace| namespace.labels().clone()))
    }

    async fn pods_at(&self, node: &NodeName, address: IpAddr) -> Result<Vec<Pod>> {
        let running = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        let params = ListParams::default().fields(&running).match_any();
        let _slot = self.listing_slots.acquire().await;
        let pods = Api::<Pod>::all(self.client.clone());
        let mut pods = api::call("list pods", pods.list(&params)).await?.items;
        pods.retain(|pod| {
            let mut addresses = pod.status.iter().flat_map(|it| &it.pod_ips).flatten();
            addresses.any(|it| it.ip.parse() == Ok(address))
        });
        Ok(pods)
    }
}
