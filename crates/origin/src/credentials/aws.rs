//! What `~/.aws` adds to the variables.

use std::{process::Stdio, time::Duration};

use modelcache_manifest::{Error, Reason, Result, quoted};
use serde::Deserialize;

use super::{
    Credentials,
    local::{expanded, from_file, in_home, path, read, variable},
    names::*,
    profile::{File, Login, Profiles, Settings},
};

const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);

/// Takes the endpoints out of `variables` if the files or a variable say so.
pub async fn files(variables: &mut Credentials) -> Result<Credentials> {
    // Keys from two places must not mix.
    let has_login = [AWS_ACCESS_KEY_ID, AWS_ROLE_ARN]
        .iter()
        .any(|name| variables.get(name).is_some())
        || variables.flag(S3_ANONYMOUS)? == Some(true);
    let file = |name, usual| match read(path(name), in_home(usual), File::parse) {
        Err(error) if has_login => {
            tracing::warn!("going on without {error}");
            Ok(File::default())
        }
        outcome => outcome.map(Option::unwrap_or_default),
    };
    let profiles = Profiles {
        config: file("AWS_CONFIG_FILE", ".aws/config")?,
        credentials: file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?,
    };
    let chosen = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
    let name = chosen.as_deref().unwrap_or("default");
    let profile = profiles.settings(name);

    let mut found = Credentials::new(profiles.places(name));
    if path("AWS_CA_BUNDLE").is_none() {
        found = found.and(from_file(CA, profile.get("ca_bundle").map(expanded), None)?);
    }
    found = found.and(from_file(
        AWS_WEB_IDENTITY_TOKEN,
        path("AWS_WEB_IDENTITY_TOKEN_FILE"),
        None,
    )?);
    if !has_login {
        let (roles, login) = profiles.login(name)?;
        if chosen.is_some() && roles.is_empty() && login == Login::None {
            tracing::warn!("the AWS profile {} is missing or has no keys", quoted(name));
        }
        found = found.and(keys(login, name).await?);
        if !roles.is_empty() {
            found = found.with(
                ROLES_TO_ASSUME,
                &serde_json::to_string(&roles).expect("roles are plain data"),
            );
            found = with_general_token_service(found, &profile);
        }
    }
    let switch = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
    if switch
        .as_deref()
        .or(profile.word("ignore_configured_endpoint_urls"))
        .is_some_and(|it| it.eq_ignore_ascii_case("true"))
    {
        for credentials in [&mut found, variables] {
            credentials.values.retain(|name, _| {
                ![AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL_STS].contains(&name.as_str())
            });
        }
    }
    Ok(found)
}

/// A role is assumed at the endpoint for all services. An identity's token never goes there.
fn with_general_token_service(found: Credentials, profile: &Settings) -> Credentials {
    let general = variable("AWS_ENDPOINT_URL").or(profile.word("endpoint_url").map(String::from));
    match general.filter(|_| found.get(AWS_WEB_IDENTITY_TOKEN).is_none()) {
        Some(endpoint) => Credentials::default()
            .with(AWS_ENDPOINT_URL_STS, &endpoint)
            .and(found),
        None => found,
    }
}

async fn keys(login: Login, profile: &str) -> Result<Credentials> {
    Ok(match login {
        Login::Keys(entries) => Credentials::new(entries),
        Login::WebIdentity { role, token_file } => {
            from_file(AWS_WEB_IDENTITY_TOKEN, Some(expanded(&token_file)), None)?
                .with(AWS_ROLE_ARN, &role)
        }
        Login::Process(command) => {
            let subject = format!(
                "the credential_process of the AWS profile {}",
                quoted(profile)
            );
            run(&command).await.map_err(|why| {
                Error::new(
                    Reason::AccessDenied,
                    format!("{subject} {why}; run it by hand to see why"),
                )
            })?
        }
        Login::Sso => {
            let remedy = "take its keys from `aws configure export-credentials`, or name that as a credential_process";
            tracing::warn!(
                "the AWS profile {} uses SSO, which is not read; {remedy}",
                quoted(profile)
            );
            Credentials::default()
        }
        Login::None => Credentials::default(),
    })
}

/// The error never has the program's output, which may hold a key.
async fn run(command: &str) -> Result<Credentials, String> {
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
    let ended = tokio::time::timeout(PROCESS_TIMEOUT, running)
        .await
        .map_err(|_| "did not end within a minute")?;
    let ended = ended.map_err(|error| format!("cannot be started ({error})"))?;
    if !ended.status.success() {
        return Err(format!("failed ({})", ended.status));
    }
    let output: Output =
        serde_json::from_slice(&ended.stdout).map_err(|_| "printed no keys as JSON")?;
    Ok(Credentials::default()
        .with(AWS_ACCESS_KEY_ID, &output.access_key_id)
        .with(AWS_SECRET_ACCESS_KEY, &output.secret_access_key)
        .with(AWS_SESSION_TOKEN, &output.session_token.unwrap_or_default()))
}
