//! Loads the credentials of this process: its variables, and the files where other tools keep their
//! logins.

use std::{env, path::PathBuf};

use futures::FutureExt;
use modelcache_manifest::{Cloud, Result};

use super::{
    Credentials, Service, aws,
    environment::{from_file, in_home, path_variable, variable},
    names::*,
};

fn hub_token_file() -> Option<PathBuf> {
    if let Some(file) = path_variable("HF_TOKEN_PATH") {
        return Some(file);
    }
    let hub_home = path_variable("HF_HOME").or_else(|| {
        let cache = path_variable("XDG_CACHE_HOME").or_else(|| in_home(".cache"))?;
        Some(cache.join("huggingface"))
    })?;
    Some(hub_home.join("token"))
}

fn is_hub_token_disabled() -> bool {
    variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(|value| {
        ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str())
    })
}

fn docker_config() -> Result<Credentials> {
    let configured = path_variable("REGISTRY_AUTH_FILE");
    let folder = path_variable("DOCKER_CONFIG").or_else(|| in_home(".docker"));
    let default = folder.map(|folder| folder.join("config.json"));
    from_file(DOCKER_CONFIG_JSON, configured, default)
}

/// Reads Google's JSON login, and the token file that it may name.
fn google_files() -> Result<Credentials> {
    let configured = path_variable("GOOGLE_APPLICATION_CREDENTIALS");
    let default = in_home(".config/gcloud/application_default_credentials.json");
    let login = from_file(GOOGLE_CREDENTIALS, configured, default)?;

    let json = login.get(GOOGLE_CREDENTIALS).unwrap_or_default();
    let config: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
    let token_file = config["credential_source"]["file"]
        .as_str()
        .map(PathBuf::from);
    let token = from_file(GOOGLE_SUBJECT_TOKEN, token_file, None)?;
    Ok(login.and(token))
}

fn all_variables() -> Credentials {
    let entries = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Credentials::new(entries)
}

async fn load(service: Service) -> Result<Credentials> {
    let mut variables = all_variables();
    let files = match service {
        Service::Hub if is_hub_token_disabled() => {
            variables.values.remove(HF_TOKEN);
            Credentials::default()
        }
        Service::Hub => from_file(HF_TOKEN, None, hub_token_file())?,
        Service::Registry => docker_config()?,
        Service::Bucket(Cloud::S3) => aws::load_files(&mut variables).await?,
        Service::Bucket(Cloud::Gcs) => google_files()?,
        Service::Bucket(Cloud::Azure) => {
            let token_file = path_variable("AZURE_FEDERATED_TOKEN_FILE");
            from_file(AZURE_FEDERATED_TOKEN, token_file, None)?
        }
        Service::Web | Service::Writer | Service::Upload => Credentials::default(),
    };
    let ca_bundle = from_file(CA, path_variable("AWS_CA_BUNDLE"), None)?;

    Ok(files.and(ca_bundle).and(variables).for_service(service))
}

impl Credentials {
    /// Loads this process's credentials for one service. A variable wins over a file. Only that
    /// service's files are read, and they are read again when a key expires.
    pub async fn from_env(service: impl Into<Service>) -> Result<Self> {
        let service = service.into();
        let credentials = load(service).await?;
        Ok(credentials.renewed_by(move || load(service).boxed()))
    }
}
