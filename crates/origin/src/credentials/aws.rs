//! Loads the credentials and settings that the files in `~/.aws` add to the variables.

use std::{process::Stdio, time::Duration};

use modelcache_manifest::{Error, Reason, Result, quoted};
use serde::Deserialize;

use super::{
    Credentials,
    environment::{expand_path, from_file, in_home, path_variable, read_file, variable},
    names::*,
    profile::{File, Login, Profiles, RoleChain, Settings},
};

const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);

/// Loads the chosen profile. If it or a variable says to ignore configured endpoints, they are also
/// removed from `variables`.
pub async fn load_files(variables: &mut Credentials) -> Result<Credentials> {
    // If the variables have a login, the profile's is not used, so that their keys never mix.
    let variables_have_login = variables.get(AWS_ACCESS_KEY_ID).is_some()
        || variables.get(AWS_ROLE_ARN).is_some()
        || variables.flag(S3_ANONYMOUS)? == Some(true);
    let profiles = read_profiles(variables_have_login)?;

    let chosen = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
    let name = chosen.as_deref().unwrap_or("default");
    let profile = profiles.settings(name);

    let mut found = Credentials::new(profiles.places(name));
    if path_variable("AWS_CA_BUNDLE").is_none() {
        let ca_file = profile.get("ca_bundle").map(expand_path);
        found = found.and(from_file(CA, ca_file, None)?);
    }
    let token_file = path_variable("AWS_WEB_IDENTITY_TOKEN_FILE");
    found = found.and(from_file(AWS_WEB_IDENTITY_TOKEN, token_file, None)?);

    if !variables_have_login {
        let RoleChain { roles, login } = profiles.login(name)?;
        if chosen.is_some() && roles.is_empty() && login == Login::None {
            tracing::warn!("the AWS profile {} is missing or has no keys", quoted(name));
        }
        found = found.and(load_login(login, name).await?);
        if !roles.is_empty() {
            let json = serde_json::to_string(&roles).expect("roles are plain data");
            found = found.with(ROLES_TO_ASSUME, &json);
            found = with_default_sts_endpoint(found, &profile);
        }
    }

    if ignores_configured_endpoints(&profile) {
        remove_endpoints(&mut found);
        remove_endpoints(variables);
    }
    Ok(found)
}

/// Reads the config and credentials files. With `skips_malformed`, a malformed one counts as empty.
fn read_profiles(skips_malformed: bool) -> Result<Profiles> {
    let read = |name: &str, default: &str| -> Result<File> {
        match read_file(path_variable(name), in_home(default), File::parse) {
            Ok(file) => Ok(file.unwrap_or_default()),
            Err(error) if skips_malformed => {
                tracing::warn!("going on without {error}");
                Ok(File::default())
            }
            Err(error) => Err(error),
        }
    };
    Ok(Profiles {
        config: read("AWS_CONFIG_FILE", ".aws/config")?,
        credentials: read("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?,
    })
}

fn ignores_configured_endpoints(profile: &Settings) -> bool {
    variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
        .as_deref()
        .or(profile.first_word("ignore_configured_endpoint_urls"))
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn remove_endpoints(credentials: &mut Credentials) {
    credentials.values.remove(AWS_ENDPOINT_URL_S3);
    credentials.values.remove(AWS_ENDPOINT_URL_STS);
}

/// Makes the endpoint for all services the default for assuming roles. This is skipped with a web
/// identity, whose token must never go there.
fn with_default_sts_endpoint(found: Credentials, profile: &Settings) -> Credentials {
    if found.get(AWS_WEB_IDENTITY_TOKEN).is_some() {
        return found;
    }

    let in_profile = profile.first_word("endpoint_url").map(String::from);
    match variable("AWS_ENDPOINT_URL").or(in_profile) {
        Some(endpoint) => Credentials::default()
            .with(AWS_ENDPOINT_URL_STS, &endpoint)
            .and(found),
        None => found,
    }
}

async fn load_login(login: Login, profile: &str) -> Result<Credentials> {
    match login {
        Login::Keys(entries) => Ok(Credentials::new(entries)),
        Login::WebIdentity { role, token_file } => {
            let token = from_file(AWS_WEB_IDENTITY_TOKEN, Some(expand_path(&token_file)), None)?;
            Ok(token.with(AWS_ROLE_ARN, &role))
        }
        Login::Process(command) => {
            let subject = format!(
                "the credential_process of the AWS profile {}",
                quoted(profile)
            );
            run_credential_process(&command).await.map_err(|why| {
                let message = format!("{subject} {why}; run it by hand to see why");
                Error::new(Reason::AccessDenied, message)
            })
        }
        Login::Sso => {
            let remedy = "take its keys from `aws configure export-credentials`, \
                          or name that as a credential_process";
            tracing::warn!(
                "the AWS profile {} uses SSO, which is not read; {remedy}",
                quoted(profile)
            );
            Ok(Credentials::default())
        }
        Login::None => Ok(Credentials::default()),
    }
}

/// Runs a `credential_process`, and parses the keys that it prints. An error never includes the
/// program's output, which may hold a key.
async fn run_credential_process(command: &str) -> Result<Credentials, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Output {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
    }

    let words = shlex::split(command).unwrap_or_default();
    let (program, arguments) = words.split_first().ok_or("is no command line")?;
    let running = tokio::process::Command::new(program)
        .args(arguments)
        .stdin(Stdio::inherit())
        .kill_on_drop(true)
        .output();
    let finished = tokio::time::timeout(PROCESS_TIMEOUT, running)
        .await
        .map_err(|_| "did not end within a minute")?;
    let finished = finished.map_err(|error| format!("cannot be started ({error})"))?;
    if !finished.status.success() {
        return Err(format!("failed ({})", finished.status));
    }

    let output: Output =
        serde_json::from_slice(&finished.stdout).map_err(|_| "printed no keys as JSON")?;
    Ok(Credentials::default()
        .with(AWS_ACCESS_KEY_ID, &output.access_key_id)
        .with(AWS_SECRET_ACCESS_KEY, &output.secret_access_key)
        .with(AWS_SESSION_TOKEN, &output.session_token.unwrap_or_default()))
}
