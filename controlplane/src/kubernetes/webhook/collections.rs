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
use crate::kubernetes::{
    api,
    controllers::model::collection::name_taken,
    crds::{
        group::CacheNodeGroup,
        model::{CachedModel, ClusterCachedModel},
    },
    names::GROUP,
};

pub async fn all_groups(client: &Client) -> Result<Vec<Name>> {
    let groups = Api::<CacheNodeGroup>::all(client.clone());
    let listed = api::call(
        "list the groups",
        groups.list_metadata(&ListParams::default()),
    )
    .await?;
    Ok(listed
        .iter()
        .filter_map(|group| group.name_any().parse().ok())
        .collect())
}

/// Moves the groups in which the collection has a claim to the front.
pub async fn sort_groups(
    client: &Client,
    namespace: &Name,
    collection: &RequestedModel,
    groups: &mut [Name],
) -> Result<()> {
    let mut without_claim = Vec::new();
    for group in groups.iter() {
        let name = format!("{}.{group}", collection.name);
        if claim::read(client, namespace, &name).await?.is_none() {
            without_claim.push(group.clone());
        }
    }

    groups.sort_by_key(|group| without_claim.contains(group));
    Ok(())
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
    check_is_no_model(client, namespace, &requested.name).await?;
    let claim = claim::find_usable(client, namespace, &requested.name, group).await?;
    if claim.object.is_none()
        && let Some(collection) = Collection::of_claim_owner(&requested.name)
    {
        warnings.push(format!(
            "the collection {collection} may have no member on the group {group} yet, so its \
             folder starts empty"
        ));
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

/// A model that has the name of the collection's claims would be mounted in its place.
async fn check_is_no_model(client: &Client, namespace: &Name, name: &Name) -> Result<()> {
    let own = Api::<CachedModel>::namespaced(client.clone(), namespace.as_str());
    let shared = Api::<ClusterCachedModel>::all(client.clone());
    let action = "read the model";
    if api::call(action, own.get_metadata_opt(name.as_str()))
        .await?
        .is_some()
        || api::call(action, shared.get_metadata_opt(name.as_str()))
            .await?
            .is_some()
    {
        return Err(name_taken(name));
    }

    Ok(())
}

/// A member has no claim of its own.
pub fn check_is_no_member(resolved: &ResolvedModel) -> Result<()> {
    match resolved.model.collection() {
        Ok(Some(collection)) => Err(Error::invalid(format!(
            "{} is a member of the collection {collection}; name that in the annotation \
             {COLLECTIONS}",
            resolved.model.key.name
        ))),
        _ => Ok(()),
    }
}
