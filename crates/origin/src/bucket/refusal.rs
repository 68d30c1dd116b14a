//! Turns the unsuccessful replies of S3, GCS and Azure into errors with remedies.

use modelcache_manifest::{Error, Reason, quoted};

use crate::{
    explanation::Explanation,
    failure::{host, misbehaved},
    file::source_changed,
    headers,
    http::Reply,
};

const GIVE_CREDENTIALS: &str = "give credentials that are current, and may list and read there";

pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    match reply.response.status().as_u16() {
        // An expired session gets a 400, and Azure answers 409 to a caller with no key.
        status @ (400 | 401 | 403 | 409) => {
            let remedy = remedy(status, &reply.explanation);
            let message = format!("{host} refuses access ({answer}); {remedy}");
            Error::new(Reason::AccessDenied, message)
        }
        404 => {
            let message = format!(
                "{host} has no such bucket or object ({answer}); \
                 check the name, the endpoint and the credentials"
            );
            Error::new(Reason::SourceNotFound, message).concerning_credentials()
        }
        412 => source_changed("it has another generation now".into()),
        301 => {
            let region =
                headers::text(reply.response.headers(), "x-amz-bucket-region").unwrap_or("another");
            let what = format!("says that the bucket is in the region {}", quoted(region));
            misbehaved(&reply.url, what)
        }
        _ => reply.unexpected(),
    }
}

fn remedy(status: u16, explanation: &Explanation) -> &'static str {
    if let Some(remedy) = remedy_for_code(&explanation.code) {
        return remedy;
    }

    let may_concern_credentials = matches!(
        explanation.code.as_str(),
        "" | "InvalidToken" | "InvalidAuthenticationInfo"
    );
    if explanation.mentions("expir") || explanation.mentions("time frame") {
        "the credentials have expired: give new ones"
    } else if explanation.mentions("kms") {
        "let the identity decrypt with the object's KMS key, and keep that key enabled"
    } else if explanation.mentions("requester pays") {
        "copy the model to another bucket, since requester pays is not supported"
    } else if status == 400 && !may_concern_credentials {
        "check the endpoint, the region and the path"
    } else {
        GIVE_CREDENTIALS
    }
}

fn remedy_for_code(code: &str) -> Option<&'static str> {
    let remedy = match code {
        "RequestTimeTooSkewed" => "set this machine's clock right",
        "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated" => {
            "restore the object from the archive tier, or exclude it"
        }
        "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion" => {
            "set AWS_REGION to the bucket's region"
        }
        "SignatureDoesNotMatch" => {
            "check the secret key of the credentials, and any proxy that rewrites requests"
        }
        "InvalidAccessKeyId" => {
            "give credentials that this endpoint knows; temporary ones may have expired"
        }
        "AuthorizationFailure" => "let this network through the storage account's firewall",
        "AuthorizationPermissionMismatch" => {
            "give the identity the role Storage Blob Data Reader, or the SAS the rights r and l"
        }
        "KeyBasedAuthenticationNotPermitted" => {
            "give the credentials of an Entra identity, since the account takes no keys"
        }
        "AccountIsDisabled" | "AllAccessDisabled" | "accountDisabled" => {
            "ask its owner to enable the account"
        }
        _ => return None,
    };
    Some(remedy)
}
