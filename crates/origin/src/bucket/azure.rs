//! Azure Blob Storage: a container's address, its listing format, and its credentials.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Bucket, Error, Name, Result};
use object_store::azure::{AzureAccessKey, AzureCredential, MicrosoftAzureBuilder, split_sas};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use super::{
    address::{escape, join_url},
    answers::Page,
    exchange::{self, ASSUMED_LIFETIME, MetadataConnector, Token},
    key::{IssuedKey, Key},
};
use crate::{Credentials, credentials::names::*, http::Http, signer::secret_header, xml::from_xml};

/// A storage account, with the credentials that are meant for it.
struct Account {
    name: Name,
    /// This is empty if the given credentials name another account.
    credentials: Credentials,
}

impl Account {
    /// The account that the source names, or else the one that the credentials name.
    fn of(bucket: &Bucket, credentials: &Credentials) -> Result<Self> {
        let connection_string = credentials
            .get(AZURE_STORAGE_CONNECTION_STRING)
            .unwrap_or_default();
        let credentials = parse_connection_string(connection_string).and(credentials.clone());

        let endpoint = credentials.endpoint(AZURE_STORAGE_ENDPOINT, "https")?;
        let in_endpoint = endpoint
            .as_ref()
            .and_then(|url| Some(url.domain()?.split_once(".blob.")?.0));
        let in_credentials = credentials.get(AZURE_STORAGE_ACCOUNT_NAME).or(in_endpoint);
        let Some(name) = bucket.account.as_deref().or(in_credentials) else {
            return Err(Error::invalid_credentials(format!(
                "no storage account is named; set {AZURE_STORAGE_ACCOUNT_NAME}, \
                 or write https://ACCOUNT.blob.core.windows.net/…"
            )));
        };
        let name: Name = name.parse()?;

        let is_same_account = in_credentials.is_none_or(|other| other == name.as_str());
        let credentials = if is_same_account {
            credentials
        } else {
            Credentials::default()
        };
        Ok(Self { name, credentials })
    }

    fn issued(&self, key: Arc<AzureCredential>, lifetime: Option<Duration>) -> IssuedKey {
        let account = self.name.to_string();
        IssuedKey {
            key: Key::Azure { key, account },
            lifetime,
        }
    }
}

/// Splits a connection string into the separate variables that it stands for.
fn parse_connection_string(text: &str) -> Credentials {
    let parts: Vec<_> = text
        .split(';')
        .filter_map(|part| part.split_once('='))
        .collect();
    let value_of = |wanted: &str| {
        parts
            .iter()
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.trim())
    };

    let mut entries: Vec<(String, String)> = Vec::new();
    // The suffix names the account's cloud. A `BlobEndpoint` is added later, and so overrides it.
    if let Some(name) = value_of("AccountName")
        && let Some(suffix) = value_of("EndpointSuffix")
    {
        let scheme = value_of("DefaultEndpointsProtocol").unwrap_or("https");
        let endpoint = format!("{scheme}://{name}.blob.{suffix}");
        entries.push((AZURE_STORAGE_ENDPOINT.into(), endpoint));
    }

    for &(name, value) in &parts {
        let variable = match name.trim().to_ascii_lowercase().as_str() {
            "accountname" => AZURE_STORAGE_ACCOUNT_NAME,
            "accountkey" => AZURE_STORAGE_ACCESS_KEY,
            "blobendpoint" => AZURE_STORAGE_ENDPOINT,
            "sharedaccesssignature" => AZURE_STORAGE_SAS_TOKEN,
            _ => continue,
        };
        entries.push((variable.into(), value.into()));
    }
    Credentials::new(entries)
}

pub fn locate(bucket: &Bucket, credentials: &Credentials) -> Result<Url> {
    let Account { name, credentials } = Account::of(bucket, credentials)?;
    let endpoint = match credentials.endpoint(AZURE_STORAGE_ENDPOINT, "https")? {
        Some(endpoint) => endpoint,
        None => Url::parse(&format!("https://{name}.blob.core.windows.net"))
            .map_err(|_| Error::invalid(format!("{name} is no storage account's name")))?,
    };
    Ok(join_url(&endpoint, &format!("/{}", bucket.name)))
}

pub fn parse_page(content: &[u8]) -> Option<Page> {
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
    let mut objects = Vec::new();
    for Blob { name, properties } in listed.blobs.all {
        let key = if name.is_encoded {
            percent_decode_str(&name.text)
                .decode_utf8()
                .ok()?
                .into_owned()
        } else {
            name.text
        };
        objects.push((key, properties.size));
    }

    Some(Page {
        objects,
        next_token: listed.next_marker.filter(|marker| !marker.is_empty()),
    })
}

/// Uses the first that is given of an account key, a SAS, an Entra identity, and the machine's own
/// identity. With none of them, requests are anonymous.
pub async fn obtain_key(
    http: &Http,
    bucket: &Bucket,
    credentials: &Credentials,
) -> Result<IssuedKey> {
    let account = Account::of(bucket, credentials)?;
    let credentials = &account.credentials;

    if let Some(key) = static_key(credentials)? {
        return Ok(account.issued(Arc::new(key), None));
    }
    if let Some(proof) = entra_proof(credentials) {
        let token = entra_token(http, credentials, &proof).await?;
        let key = AzureCredential::BearerToken(token.value);
        return Ok(account.issued(Arc::new(key), token.lifetime));
    }
    if credentials.flag(INSTANCE_IDENTITY)? == Some(true) {
        let key = instance_key(&account)
            .await
            .map_err(exchange::no_instance_identity)?;
        return Ok(account.issued(key, ASSUMED_LIFETIME));
    }
    Ok(IssuedKey::permanent(Key::Anonymous))
}

/// The account key or the SAS, if the credentials have one.
fn static_key(credentials: &Credentials) -> Result<Option<AzureCredential>> {
    if let Some(key) = credentials.get(AZURE_STORAGE_ACCESS_KEY) {
        // KServe's docs put a SAS in this variable. A real key is base64, which has `=` only at its
        // end.
        let is_sas = key.split(['?', '&']).any(|pair| pair.starts_with("sig="));
        if is_sas {
            return parse_sas(credentials, AZURE_STORAGE_ACCESS_KEY).map(Some);
        }
        let key = AzureAccessKey::try_new(key).map_err(|_| malformed(AZURE_STORAGE_ACCESS_KEY))?;
        return Ok(Some(AzureCredential::AccessKey(key)));
    }
    if credentials.get(AZURE_STORAGE_SAS_TOKEN).is_some() {
        return parse_sas(credentials, AZURE_STORAGE_SAS_TOKEN).map(Some);
    }
    Ok(None)
}

fn parse_sas(credentials: &Credentials, variable: &str) -> Result<AzureCredential> {
    let token = credentials.header_value(variable)?.unwrap_or_default();
    let pairs = split_sas(token).map_err(|_| malformed(variable))?;
    Ok(AzureCredential::SASToken(pairs))
}

fn malformed(variable: &str) -> Error {
    Error::invalid(format!(
        "{variable} is malformed; copy it again from the storage account"
    ))
}

/// The form fields that prove an Entra identity: a client secret, or else a federated token.
fn entra_proof(credentials: &Credentials) -> Option<Vec<(&str, &str)>> {
    if let Some(secret) = credentials.get(AZURE_CLIENT_SECRET) {
        return Some(vec![("client_secret", secret)]);
    }
    let token = credentials.get(AZURE_FEDERATED_TOKEN)?;
    Some(vec![
        (
            "client_assertion_type",
            "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        ),
        ("client_assertion", token),
    ])
}

async fn entra_token(
    http: &Http,
    credentials: &Credentials,
    proof: &[(&str, &str)],
) -> Result<Token> {
    let incomplete = || {
        Error::invalid_credentials(format!(
            "an Entra identity needs {AZURE_CLIENT_ID} and {AZURE_TENANT_ID}; give both"
        ))
    };
    let client = credentials.get(AZURE_CLIENT_ID).ok_or_else(incomplete)?;
    let tenant = credentials.get(AZURE_TENANT_ID).ok_or_else(incomplete)?;

    let authority = credentials
        .endpoint(AZURE_AUTHORITY_HOST, "https")?
        .unwrap_or_else(|| Url::parse("https://login.microsoftonline.com").expect("a fixed URL"));
    let path = format!("/{}/oauth2/v2.0/token", escape(tenant));
    let mut fields = vec![
        ("grant_type", "client_credentials"),
        ("client_id", client),
        ("scope", "https://storage.azure.com/.default"),
    ];
    fields.extend_from_slice(proof);

    let token = exchange::oauth(http, join_url(&authority, &path), &fields).await?;
    // Check that the token can go into a header.
    secret_header(&token.value)?;
    Ok(token)
}

/// Asks the metadata service for the key of the machine's managed identity.
async fn instance_key(account: &Account) -> object_store::Result<Arc<AzureCredential>> {
    let mut builder = MicrosoftAzureBuilder::new()
        .with_account(account.name.as_str())
        .with_container_name("unused")
        .with_http_connector(MetadataConnector)
        .with_retry(exchange::few_retries());
    if let Some(client) = account.credentials.get(AZURE_CLIENT_ID) {
        builder = builder.with_client_id(client);
    }

    let store = builder.build()?;
    store.credentials().get_credential().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_names_its_own_cloud() {
        let modelcache_manifest::Source::Bucket(source) = "az://c/m".parse().unwrap() else {
            panic!()
        };
        let text = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=aw==;\
                    EndpointSuffix=core.example.test";
        let credentials = Credentials::default().with(AZURE_STORAGE_CONNECTION_STRING, text);
        assert_eq!(
            locate(&source.bucket, &credentials).unwrap().as_str(),
            "https://a.blob.core.example.test/c"
        );
    }
}
