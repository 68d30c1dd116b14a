//! Gives a pod the folders of its collections.
//!
//! A folder is mounted whole, since a `subPath` could not show a change. The pod waits for no
//! member.

use kube::{Api, Client, ResourceExt, api::ListParams};
use modelcache_manifest::{Collection, Error, Name, Result};

use super::{
    annotations::{COLLECTIONS, RequestedModel},
    claim,
    pod::Mount,
    select::ResolvedModel,
};
use crate::kubernetes::{api, crds::group::CacheNodeGroup, names::GROUP};

/// The groups to choose from for a pod that has only collections: those in which the first has a
/// claim, or else all.
pub async fn groups(
    client: &Client,
    namespace: &Name,
    first: &RequestedModel,
) -> Result<Vec<Name>> {
    let groups = Api::<CacheNodeGroup>::all(client.clone());
    let listed = api::call(
        "list the groups",
        groups.list_metadata(&ListParams::default()),
    )
    .await?;
    let all: Vec<Name> = listed
        .iter()
        .filter_map(|group| group.name_any().parse().ok())
        .collect();

    let mut with_claim = Vec::new();
    for group in &all {
        if claim::read(client, namespace, &format!("{}.{group}", first.name))
            .await?
            .is_some()
        {
            with_claim.push(group.clone());
        }
    }
    Ok(if with_claim.is_empty() {
        all
    } else {
        with_claim
    })
}

pub fn no_group() -> Error {
    Error::invalid(format!(
        "{COLLECTIONS}: no group is open to this namespace; name one in {GROUP}"
    ))
}

pub async fn mount(
    client: &Client,
    namespace: &Name,
    group: &Name,
    requested: &RequestedModel,
    warnings: &mut Vec<String>,
) -> Result<Mount> {
    let claim = claim::find_usable(client, namespace, &requested.name, group).await?;
    if claim.object.is_none()
        && let Some(collection) = Collection::of_claim_owner(&requested.name)
    {
        warnings.push(format!("the collection {collection} may have no member on the group {group} yet, so its folder starts empty"));
    }

    Ok(Mount {
        model: requested.name.clone(),
        claim: claim.name,
        sub_path: None,
        path: requested.path.clone(),
        revision: None,
        is_from_hub: false,
    })
}

/// A member has no claim of its own.
pub fn check_is_no_member(resolved: &ResolvedModel) -> Result<()> {
    match resolved.model.collection() {
        Ok(Some(collection)) => Err(Error::invalid(format!(
            "{} is a member of the collection {collection}; name that in the annotation {COLLECTIONS}",
            resolved.model.key.name
        ))),
        _ => Ok(()),
    }
}
