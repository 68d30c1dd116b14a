//! The credentials of this process: its variables, and the files where other tools keep their logins.

use std::{env, fs, io::ErrorKind, path::PathBuf};

use futures::FutureExt;
use modelcache_manifest::{decoded_text, plain_text};

use super::{Credentials, names::*, profile::aws_profile};

type Entry = (String, String);

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn in_home(name: &str) -> Option<PathBuf> {
    Some(path("HOME")?.join(name))
}

/// A file that a variable names is expected to exist, and one in its usual place is not.
fn read(named: Option<PathBuf>, usual: Option<PathBuf>) -> Option<Vec<u8>> {
    let (is_expected, path) = (named.is_some(), named.or(usual)?);
    let warn = |error: &std::io::Error| {
        if is_expected || error.kind() != ErrorKind::NotFound {
            tracing::warn!("going on without {}: {error}", path.display());
        }
    };
    fs::read(&path).inspect_err(warn).ok()
}

fn hub_token_file() -> Option<PathBuf> {
    let cache = || path("XDG_CACHE_HOME").or_else(|| in_home(".cache"));
    Some(path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")))?.join("token"))
}

fn stored_aws_login() -> Vec<Entry> {
    let profile = env::var("AWS_PROFILE").ok().filter(|name| !name.is_empty()).unwrap_or("default".into());
    let files = [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")];
    let texts = files.into_iter().filter_map(|(variable, usual)| read(path(variable), in_home(usual)));
    let is_key = |name: &str| !name.contains("REGION") && !name.contains("ENDPOINT");
    let has_keys = |entries: &[Entry]| entries.iter().any(|(name, _)| name == AWS_ACCESS_KEY_ID);
    // Keys from two places must not mix, and a role in a profile is assumed in a way that we do not know.
    let mut found = Vec::<Entry>::new();
    for entries in texts.map(|text| aws_profile(&plain_text(&text), &profile)) {
        found.retain(|(name, _)| !is_key(name) || !has_keys(&entries));
        found.extend(entries);
    }
    let has_own = [AWS_ACCESS_KEY_ID, AWS_ROLE_ARN].into_iter().any(|name| path(name).is_some());
    if path("AWS_PROFILE").is_some() && !has_own && !has_keys(&found) {
        tracing::warn!("the AWS profile {profile:?} is missing or has no keys; for SSO or a role, export its keys");
    }
    found.retain(|(name, _)| name != AWS_ROLE_ARN && (!has_own || !is_key(name)));
    found
}

fn load() -> Credentials {
    let google =
        read(path("GOOGLE_APPLICATION_CREDENTIALS"), in_home(".config/gcloud/application_default_credentials.json"));
    let google_token = google.as_ref().and_then(|content| {
        let config: serde_json::Value = serde_json::from_str(&decoded_text(content)).ok()?;
        Some(config["credential_source"]["file"].as_str()?.into())
    });
    let docker_config = path("DOCKER_CONFIG").or_else(|| in_home(".docker")).map(|folder| folder.join("config.json"));
    let files = [
        (HF_TOKEN, read(None, path("HF_TOKEN_PATH").or_else(hub_token_file))),
        (AWS_WEB_IDENTITY_TOKEN, read(path("AWS_WEB_IDENTITY_TOKEN_FILE"), None)),
        (CA, read(path("AWS_CA_BUNDLE"), None)),
        (GOOGLE_SUBJECT_TOKEN, read(google_token, None)),
        (GOOGLE_CREDENTIALS, google),
        (AZURE_FEDERATED_TOKEN, read(path("AZURE_FEDERATED_TOKEN_FILE"), None)),
        (DOCKER_CONFIG_JSON, read(path("REGISTRY_AUTH_FILE"), docker_config)),
    ];
    let files = files.into_iter().filter_map(|(name, content)| Some((name.into(), plain_text(&content?))));
    let variables =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Credentials::new(files.chain(stored_aws_login())).and(Credentials::new(variables))
}

impl Credentials {
    /// A variable wins over a file. The files are read again when a key runs out.
    pub fn from_env() -> Self {
        load().renewed_by(|| async { Ok(load()) }.boxed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_read_as_people_write_it() {
        let text = "[default]\nregion=a\n[ profile \"work\" ] # mine\n# aws_access_key_id = old\nAWS_Access_Key_ID = \"id\" ; new\nregion: b";
        let found = Credentials::new(aws_profile(text, "work"));
        assert_eq!(format!("{:?}", found.expose()), r#"{"AWS_ACCESS_KEY_ID": "id", "AWS_REGION": "b"}"#);
    }
}
