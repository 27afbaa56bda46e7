//! rustls's errors, as a cause and its fix. None of them holds a key.

use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error, InvalidMessage};

pub fn explain(error: &Error) -> String {
    match error {
        Error::DecryptError => "a record fails its check, so it was altered on the way".to_owned(),
        Error::InvalidMessage(
            InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
        ) => "it sent bytes that are not TLS; a Polyrail peer needs tls in place of tcp in `transports`"
            .to_owned(),
        Error::NoCertificatesPresented => {
            "it showed no certificate, and tls.require_client_certificate is set".to_owned()
        }
        Error::InvalidCertificate(error) => of_certificate(error),
        Error::AlertReceived(alert) => of_alert(*alert),
        other => other.to_string(),
    }
}

fn of_certificate(error: &Certificate) -> String {
    let fix = match error {
        Certificate::ApplicationVerificationFailure => {
            return "its key is not the one in the worker's address, so another process answers there"
                .to_owned();
        }
        Certificate::UnknownIssuer | Certificate::BadSignature => {
            return "its certificate is not from an authority in tls.ca".to_owned();
        }
        Certificate::Expired | Certificate::ExpiredContext { .. } => "renew it",
        Certificate::NotValidYet | Certificate::NotValidYetContext { .. } => "check both clocks",
        Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
            "set tls.server_name to one of its subject's alternative names"
        }
        _ => "it must be a sound certificate for this purpose, and not an authority's own",
    };
    // The names in it are the peer's own text.
    let error = error.to_string().replace(char::is_control, " ");
    format!("its certificate is refused: {error}; {fix}")
}

fn of_alert(alert: Alert) -> String {
    let cause = match alert {
        Alert::CertificateRequired => {
            "it requires a client's certificate; set tls.certificate and tls.key"
        }
        Alert::CertificateExpired => {
            "it says that our certificate has expired, or is not valid yet"
        }
        Alert::UnknownCA => "it does not trust the authority of our certificate",
        Alert::BadCertificate | Alert::UnsupportedCertificate | Alert::CertificateUnknown => {
            "it refuses our certificate, whose names or purposes do not fit"
        }
        Alert::AccessDenied => "it expected another worker's key here",
        Alert::BadRecordMac => "it got a record that was altered on the way",
        other => return format!("it gave up with the alert {other:?}"),
    };
    cause.to_owned()
}
