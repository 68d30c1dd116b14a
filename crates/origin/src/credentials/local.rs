//! The credentials of this process: its variables, and the files where other tools keep their logins.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use futures::FutureExt;
use modelcache_manifest::{Cloud, Result, pem_text, plain_text};

use super::{Credentials, Service, aws, names::*};

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and `$NAME` expanded, as boto3 and huggingface_hub read paths.
pub fn expanded(path: &str) -> PathBuf {
    shellexpand::full_with_context_no_errors(path, || variable("HOME"), variable)
        .into_owned()
        .into()
}

pub fn path(name: &str) -> Option<PathBuf> {
    let given = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(
        given
            .to_str()
            .map_or_else(|| PathBuf::from(&given), expanded),
    )
}

pub fn in_home(name: &str) -> Option<PathBuf> {
    Some(path("HOME")?.join(name))
}

/// A file that a variable names is expected to exist, and one in its usual place is not.
pub fn read<T>(
    named: Option<PathBuf>,
    usual: Option<PathBuf>,
    parse: impl Fn(&[u8]) -> Result<T>,
) -> Result<Option<T>> {
    let is_expected = named.is_some();
    let Some(path) = named.or(usual) else {
        return Ok(None);
    };
    match fs::read(&path) {
        Ok(content) => parse(&content)
            .map(Some)
            .map_err(|error| error.about(path.display())),
        Err(error) => {
            if is_expected || error.kind() != ErrorKind::NotFound {
                tracing::warn!("going on without {}: {error}", path.display());
            }
            Ok(None)
        }
    }
}

/// A file's text, as the value of `name`.
pub fn from_file(
    name: &str,
    named: Option<PathBuf>,
    usual: Option<PathBuf>,
) -> Result<Credentials> {
    let parse = |content: &[u8]| {
        if name == CA {
            Ok(pem_text(content))
        } else {
            plain_text(content)
        }
    };
    Ok(Credentials::new(
        read(named, usual, parse)?.map(|text| (name.into(), text)),
    ))
}

fn hub_token_file() -> Option<PathBuf> {
    let cache = || path("XDG_CACHE_HOME").or_else(|| in_home(".cache"));
    path("HF_TOKEN_PATH").or_else(|| {
        Some(
            path("HF_HOME")
                .or_else(|| Some(cache()?.join("huggingface")))?
                .join("token"),
        )
    })
}

fn google_files() -> Result<Credentials> {
    let usual = in_home(".config/gcloud/application_default_credentials.json");
    let login = from_file(
        GOOGLE_CREDENTIALS,
        path("GOOGLE_APPLICATION_CREDENTIALS"),
        usual,
    )?;
    let config: serde_json::Value =
        serde_json::from_str(login.get(GOOGLE_CREDENTIALS).unwrap_or_default()).unwrap_or_default();
    let token_file = config["credential_source"]["file"]
        .as_str()
        .map(|file| Path::new(file).into());
    Ok(login.and(from_file(GOOGLE_SUBJECT_TOKEN, token_file, None)?))
}

async fn load(service: Service) -> Result<Credentials> {
    let variables = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let mut variables = Credentials::new(variables);
    let is_true =
        |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
    let files = match service {
        Service::Hub if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true) => {
            variables.values.remove(HF_TOKEN);
            Credentials::default()
        }
        Service::Hub => from_file(HF_TOKEN, None, hub_token_file())?,
        Service::Registry => {
            let folder = path("DOCKER_CONFIG").or_else(|| in_home(".docker"));
            from_file(
                DOCKER_CONFIG_JSON,
                path("REGISTRY_AUTH_FILE"),
                folder.map(|it| it.join("config.json")),
            )?
        }
        Service::Bucket(Cloud::S3) => aws::files(&mut variables).await?,
        Service::Bucket(Cloud::Gcs) => google_files()?,
        Service::Bucket(Cloud::Azure) => from_file(
            AZURE_FEDERATED_TOKEN,
            path("AZURE_FEDERATED_TOKEN_FILE"),
            None,
        )?,
        Service::Web | Service::Writer => Credentials::default(),
    };
    Ok(files
        .and(from_file(CA, path("AWS_CA_BUNDLE"), None)?)
        .and(variables)
        .for_service(service))
}

impl Credentials {
    /// A variable wins over a file. Only that service's files are read, and they are read again when a key runs out.
    pub async fn from_env(service: impl Into<Service>) -> Result<Self> {
        let service = service.into();
        Ok(load(service)
            .await?
            .renewed_by(move || load(service).boxed()))
    }
}
