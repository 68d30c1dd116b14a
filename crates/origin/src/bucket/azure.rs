use std::sync::Arc;

use modelcache_manifest::{Bucket, Error, Name, Result};
use object_store::azure::{AzureAccessKey, AzureCredential, MicrosoftAzureBuilder, split_sas};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use super::{
    Page, below, escape,
    exchange::{self, ASSUMED_LIFETIME, ToMetadata},
    from_xml,
    session::{Granted, Key},
};
use crate::{Credentials, credentials::names::*, http::Http, signer::secret_header};

/// The account, with the credentials that are meant for it. A connection string is taken apart.
fn account(bucket: &Bucket, credentials: &Credentials) -> Result<(Name, Credentials)> {
    let parts = credentials
        .get(AZURE_STORAGE_CONNECTION_STRING)
        .into_iter()
        .flat_map(|text| text.split(';'));
    let parts: Vec<_> = parts.filter_map(|part| part.split_once('=')).collect();
    let said = |name| {
        parts
            .iter()
            .find(|it| it.0.trim().eq_ignore_ascii_case(name))
            .map(|it| it.1.trim())
    };
    let scheme = said("DefaultEndpointsProtocol").unwrap_or("https");
    let in_own_cloud = said("AccountName").zip(said("EndpointSuffix"));
    let in_own_cloud = in_own_cloud.map(|(name, suffix)| {
        (
            AZURE_STORAGE_ENDPOINT.into(),
            format!("{scheme}://{name}.blob.{suffix}"),
        )
    });
    let part = |(name, value): (&str, &str)| {
        let name = match name.trim().to_ascii_lowercase().as_str() {
            "accountname" => AZURE_STORAGE_ACCOUNT_NAME,
            "accountkey" => AZURE_STORAGE_ACCESS_KEY,
            "blobendpoint" => AZURE_STORAGE_ENDPOINT,
            "sharedaccesssignature" => AZURE_STORAGE_SAS_TOKEN,
            _ => return None,
        };
        Some((name.into(), value.into()))
    };
    let credentials = Credentials::new(
        in_own_cloud
            .into_iter()
            .chain(parts.iter().copied().filter_map(part)),
    )
    .and(credentials.clone());
    let endpoint = credentials.endpoint(AZURE_STORAGE_ENDPOINT, "https")?;
    let in_endpoint = endpoint
        .as_ref()
        .and_then(|url| Some(url.domain()?.split_once(".blob.")?.0));
    let own = credentials.get(AZURE_STORAGE_ACCOUNT_NAME).or(in_endpoint);
    let missing = || {
        Error::invalid_credentials(format!(
            "no storage account is named; set {AZURE_STORAGE_ACCOUNT_NAME}, or write https://ACCOUNT.blob.core.windows.net/…"
        ))
    };
    let name: Name = bucket
        .account
        .as_deref()
        .or(own)
        .ok_or_else(missing)?
        .parse()?;
    let is_meant = own.is_none_or(|own| own == name.as_str());
    Ok((
        name,
        if is_meant {
            credentials
        } else {
            Credentials::default()
        },
    ))
}

pub fn locate(bucket: &Bucket, credentials: &Credentials) -> Result<Url> {
    let (account, credentials) = account(bucket, credentials)?;
    let usual = || {
        Url::parse(&format!("https://{account}.blob.core.windows.net"))
            .map_err(|_| Error::invalid(format!("{account} is no storage account's name")))
    };
    Ok(below(
        &credentials
            .endpoint(AZURE_STORAGE_ENDPOINT, "https")?
            .map_or_else(usual, Ok)?,
        &format!("/{}", bucket.name),
    ))
}

pub fn page(content: &[u8]) -> Option<Page> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        blobs: Blobs,
        next_marker: Option<String>,
    }
    #[derive(Deserialize)]
    struct Blobs {
        #[serde(default, rename = "Blob")]
        all: Vec<Blob>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Blob {
        name: BlobName,
        properties: Properties,
    }
    #[derive(Deserialize)]
    struct BlobName {
        #[serde(default, rename = "@Encoded")]
        is_encoded: bool,
        #[serde(rename = "$text")]
        text: String,
    }
    #[derive(Deserialize)]
    struct Properties {
        #[serde(rename = "Content-Length")]
        size: u64,
    }
    let listed: Listed = from_xml(content).ok()?;
    let object = |Blob { name, properties }| {
        Some((
            if name.is_encoded {
                percent_decode_str(&name.text).decode_utf8().ok()?.into()
            } else {
                name.text
            },
            properties.size,
        ))
    };
    let objects = listed
        .blobs
        .all
        .into_iter()
        .map(object)
        .collect::<Option<_>>()?;
    Some(Page {
        objects,
        next: listed.next_marker.filter(|marker| !marker.is_empty()),
    })
}

pub async fn key(http: &Http, bucket: &Bucket, credentials: &Credentials) -> Result<Granted> {
    let (account, credentials) = account(bucket, credentials)?;
    let granted = |key, lifetime| Ok((Key::Azure(key, account.to_string()), lifetime));
    let malformed = |name| {
        move |_| {
            Error::invalid(format!(
                "{name} is malformed; copy it again from the storage account"
            ))
        }
    };
    let sas = |name| {
        let token = credentials.word(name)?.unwrap_or_default();
        granted(
            Arc::new(AzureCredential::SASToken(
                split_sas(token).map_err(|_| ()).map_err(malformed(name))?,
            )),
            None,
        )
    };
    match credentials.get(AZURE_STORAGE_ACCESS_KEY) {
        // KServe's docs put a SAS here. A key is base64, which has `=` only at its end.
        Some(key) if key.split(['?', '&']).any(|pair| pair.starts_with("sig=")) => {
            return sas(AZURE_STORAGE_ACCESS_KEY);
        }
        Some(key) => {
            let key = AzureAccessKey::try_new(key)
                .map_err(|_| ())
                .map_err(malformed(AZURE_STORAGE_ACCESS_KEY))?;
            return granted(Arc::new(AzureCredential::AccessKey(key)), None);
        }
        None if credentials.get(AZURE_STORAGE_SAS_TOKEN).is_some() => {
            return sas(AZURE_STORAGE_SAS_TOKEN);
        }
        None => {}
    }
    let proof = match (
        credentials.get(AZURE_CLIENT_SECRET),
        credentials.get(AZURE_FEDERATED_TOKEN),
    ) {
        (Some(secret), _) => vec![("client_secret", secret)],
        (_, Some(token)) => vec![
            (
                "client_assertion_type",
                "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            ),
            ("client_assertion", token),
        ],
        _ if credentials.flag(INSTANCE_IDENTITY)? != Some(true) => {
            return Ok((Key::Anonymous, None));
        }
        _ => {
            let builder = MicrosoftAzureBuilder::new()
                .with_account(account.as_str())
                .with_container_name("unused");
            let builder = credentials
                .get(AZURE_CLIENT_ID)
                .into_iter()
                .fold(builder, MicrosoftAzureBuilder::with_client_id);
            let builder = builder
                .with_http_connector(ToMetadata)
                .with_retry(exchange::few_retries());
            let key = async { builder.build()?.credentials().get_credential().await };
            return granted(
                key.await.map_err(exchange::no_instance_identity)?,
                ASSUMED_LIFETIME,
            );
        }
    };
    let incomplete = || {
        Error::invalid_credentials(format!(
            "an Entra identity needs {AZURE_CLIENT_ID} and {AZURE_TENANT_ID}; give both"
        ))
    };
    let (client, tenant) = credentials
        .get(AZURE_CLIENT_ID)
        .zip(credentials.get(AZURE_TENANT_ID))
        .ok_or_else(incomplete)?;
    let usual = || Url::parse("https://login.microsoftonline.com").expect("a fixed URL");
    let authority = credentials
        .endpoint(AZURE_AUTHORITY_HOST, "https")?
        .unwrap_or_else(usual);
    let fields = [
        ("grant_type", "client_credentials"),
        ("client_id", client),
        ("scope", "https://storage.azure.com/.default"),
    ];
    let url = below(
        &authority,
        &format!("/{}/oauth2/v2.0/token", escape(tenant)),
    );
    let (token, lifetime) = exchange::oauth(http, url, &[&fields, &proof[..]].concat()).await?;
    secret_header(&token)?;
    granted(Arc::new(AzureCredential::BearerToken(token)), lifetime)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_names_its_own_cloud() {
        let modelcache_manifest::Source::Bucket(source) = "az://c/m".parse().unwrap() else {
            panic!()
        };
        let text = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=aw==;EndpointSuffix=core.example.test";
        let credentials = Credentials::default().with(AZURE_STORAGE_CONNECTION_STRING, text);
        assert_eq!(
            locate(&source.bucket, &credentials).unwrap().as_str(),
            "https://a.blob.core.example.test/c"
        );
    }
}
