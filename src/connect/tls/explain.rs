//! Says why TLS has failed, in terms of what an operator can change.

use std::io;

use tokio_rustls::rustls::{AlertDescription, CertificateError, Error, PeerIncompatible};

use crate::protocol::Role;

/// Rewrites the errors that come from TLS itself, as the end that has `role` sees them.
pub(super) fn explain(error: io::Error, role: Role) -> io::Error {
    let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) else {
        return error;
    };
    let (own, peer) = match role {
        Role::Client => ("client", "server"),
        Role::Server => ("server", "client"),
    };
    let text = match cause {
        Error::InvalidCertificate(flaw) => format!("the {peer}'s certificate {}", describe(flaw)),
        Error::NoCertificatesPresented => format!("the {peer} showed no certificate"),
        Error::AlertReceived(AlertDescription::CertificateRequired) => {
            "the server requires a client certificate; give tls_config an identity".into()
        }
        Error::AlertReceived(AlertDescription::NoApplicationProtocol)
        | Error::NoApplicationProtocol => format!("the {peer} speaks TLS, but not Weir inside it"),
        Error::AlertReceived(AlertDescription::ProtocolVersion)
        | Error::PeerIncompatible(
            PeerIncompatible::SupportedVersionsExtensionRequired
            | PeerIncompatible::Tls12NotOfferedOrEnabled
            | PeerIncompatible::Tls12NotOffered
            | PeerIncompatible::ServerDoesNotSupportTls12Or13
            | PeerIncompatible::ServerTlsVersionIsDisabledByOurConfig,
        ) => format!("the {peer}'s TLS is too old: Weir needs TLS 1.3, and gRPC 1.2 or 1.3"),
        Error::AlertReceived(alert) => match describe_alert(*alert) {
            Some(flaw) => format!("the {peer} says that this {own}'s certificate {flaw}"),
            None => format!("the {peer} ended TLS with the alert {alert:?}"),
        },
        Error::InvalidMessage(flaw) => format!("the {peer} does not speak TLS ({flaw:?})"),
        Error::InvalidCertRevocationList(flaw) => {
            format!("the revocation list for the {peer}'s certificate cannot be used ({flaw:?})")
        }
        other => format!("TLS failed: {other}"),
    };
    // A certificate's names are the peer's text.
    io::Error::new(io::ErrorKind::InvalidData, crate::text::printable(&text))
}

const UNTRUSTED: &str = "is not signed by a trusted authority";

fn describe(flaw: &CertificateError) -> String {
    match flaw {
        CertificateError::UnknownIssuer => UNTRUSTED.into(),
        CertificateError::BadSignature => format!("{UNTRUSTED}: a signature is wrong"),
        CertificateError::ExpiredContext { time, not_after } => {
            format!("expired {} s ago", time.as_secs().saturating_sub(not_after.as_secs()))
        }
        CertificateError::NotValidYetContext { time, not_before } => {
            let wait = not_before.as_secs().saturating_sub(time.as_secs());
            format!("is not valid for another {wait} s; check both clocks")
        }
        CertificateError::NotValidForNameContext { expected, presented } => {
            format!("is not for {}, but for [{}]", expected.to_str(), presented.join(", "))
        }
        CertificateError::Revoked => "is revoked".into(),
        CertificateError::UnknownRevocationStatus => "is from an authority that has no revocation \
            list here; add its list, or allow_unknown_revocation_status"
            .into(),
        CertificateError::ExpiredRevocationListContext { time, next_update } => {
            let age = time.as_secs().saturating_sub(next_update.as_secs());
            format!("cannot be checked: its authority's revocation list expired {age} s ago")
        }
        other => format!("is not valid: {other}"),
    }
}

fn describe_alert(alert: AlertDescription) -> Option<&'static str> {
    Some(match alert {
        AlertDescription::UnknownCA => UNTRUSTED,
        AlertDescription::DecryptError => "has a wrong signature",
        AlertDescription::CertificateExpired => "has expired, or is not valid yet",
        AlertDescription::CertificateRevoked => "is revoked",
        AlertDescription::UnsupportedCertificate => "is not meant for this use",
        AlertDescription::BadCertificate => "is for another name, or malformed",
        AlertDescription::CertificateUnknown => "is not acceptable",
        _ => return None,
    })
}
