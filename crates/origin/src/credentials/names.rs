//! The names of environment variables and of a Secret's keys. They are a public interface, which
//! docs/credentials.md lists.

/// Declares a constant for each name, and a list of them all. A constant's value is its own name,
/// unless a literal is given. tests/e2e/compatibility.rs reads the invocations as text.
macro_rules! names {
    ($list:ident: $($constant:ident $(= $name:literal)?),* $(,)?) => {
        $(pub const $constant: &str = [$($name,)? stringify!($constant)][0];)*
        pub const $list: &[&str] = &[$($constant),*];
    };
}

names!(HUB: HF_TOKEN, HF_ENDPOINT);
names!(WEB: HEADERS_HOST = "https-host", HEADERS = "headers");
names!(OCI: DOCKER_CONFIG_JSON = ".dockerconfigjson", OCI_PLAIN_HTTP);
names!(
    S3: AWS_ACCESS_KEY_ID,
    AWS_SECRET_ACCESS_KEY,
    AWS_ENDPOINT_URL_S3,
    AWS_SESSION_TOKEN,
    AWS_REGION,
    AWS_ROLE_ARN,
    AWS_WEB_IDENTITY_TOKEN,
    AWS_ENDPOINT_URL_STS,
    ROLES_TO_ASSUME = "MODELCACHE_AWS_ROLES",
    S3_ANONYMOUS,
    S3_USE_HTTPS,
    S3_USE_VIRTUAL_BUCKET,
);
names!(
    GCS: GOOGLE_CREDENTIALS,
    GOOGLE_OAUTH_ACCESS_TOKEN,
    STORAGE_EMULATOR_HOST,
    GOOGLE_SUBJECT_TOKEN,
);
names!(
    AZURE: AZURE_STORAGE_ACCESS_KEY,
    AZURE_STORAGE_CONNECTION_STRING,
    AZURE_STORAGE_SAS_TOKEN,
    AZURE_STORAGE_ACCOUNT_NAME,
    AZURE_STORAGE_ENDPOINT,
    AZURE_CLIENT_ID,
    AZURE_CLIENT_SECRET,
    AZURE_TENANT_ID,
    AZURE_FEDERATED_TOKEN,
    AZURE_AUTHORITY_HOST,
);
names!(COMMON: CA = "ca.crt", INSTANCE_IDENTITY = "MODELCACHE_INSTANCE_IDENTITY");

/// The short-lived tokens that prove a workload identity.
pub const IDENTITY_TOKENS: [&str; 3] = [
    AWS_WEB_IDENTITY_TOKEN,
    GOOGLE_SUBJECT_TOKEN,
    AZURE_FEDERATED_TOKEN,
];
/// The names whose values are hidden in messages.
pub const SECRETS: [&str; 7] = [
    HF_TOKEN,
    AWS_ACCESS_KEY_ID,
    AWS_SECRET_ACCESS_KEY,
    AWS_SESSION_TOKEN,
    GOOGLE_OAUTH_ACCESS_TOKEN,
    AZURE_STORAGE_ACCESS_KEY,
    AZURE_CLIENT_SECRET,
];
/// The prefix of KServe's annotations on a Secret.
pub const KSERVE: &str = "serving.kserve.io/";

/// Each alias, and the name that it stands for. The name itself wins, and then the earlier alias.
pub const ALIASES: &[(&str, &str)] = &[
    ("HUGGING_FACE_HUB_TOKEN", HF_TOKEN),
    ("AWS_SECURITY_TOKEN", AWS_SESSION_TOKEN),
    ("awsAccessKeyID", AWS_ACCESS_KEY_ID),
    ("awsSecretAccessKey", AWS_SECRET_ACCESS_KEY),
    ("AWS_DEFAULT_REGION", AWS_REGION),
    ("serving.kserve.io/s3-region", AWS_REGION),
    // This sets only S3's endpoint, although the AWS tools also send the token exchange there.
    ("AWS_ENDPOINT_URL", AWS_ENDPOINT_URL_S3),
    ("AWS_S3_ENDPOINT", AWS_ENDPOINT_URL_S3),
    ("S3_ENDPOINT", AWS_ENDPOINT_URL_S3),
    ("serving.kserve.io/s3-endpoint", AWS_ENDPOINT_URL_S3),
    ("awsAnonymousCredential", S3_ANONYMOUS),
    ("serving.kserve.io/s3-useanoncredential", S3_ANONYMOUS),
    ("serving.kserve.io/s3-usehttps", S3_USE_HTTPS),
    ("S3_USER_VIRTUAL_BUCKET", S3_USE_VIRTUAL_BUCKET),
    (
        "serving.kserve.io/s3-usevirtualbucket",
        S3_USE_VIRTUAL_BUCKET,
    ),
    ("gcloud-application-credentials.json", GOOGLE_CREDENTIALS),
    ("AZURE_STORAGE_KEY", AZURE_STORAGE_ACCESS_KEY),
    ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_STORAGE_ACCESS_KEY),
    ("AZURE_STORAGE_ACCOUNT", AZURE_STORAGE_ACCOUNT_NAME),
    ("AZ_CLIENT_ID", AZURE_CLIENT_ID),
    ("AZ_CLIENT_SECRET", AZURE_CLIENT_SECRET),
    ("AZ_TENANT_ID", AZURE_TENANT_ID),
];

pub fn all() -> impl Iterator<Item = &'static str> {
    [HUB, WEB, OCI, S3, GCS, AZURE, COMMON]
        .into_iter()
        .flatten()
        .copied()
}
