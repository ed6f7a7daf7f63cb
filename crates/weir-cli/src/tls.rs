//! The `--tls-*` options, for any command that calls, serves or does both.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;
use weir_rpc::{
    Certificate, ChannelBuilder, ClientTlsConfig, Identity, LinkKind, RevocationList,
    ServerBuilder, ServerTlsConfig,
};

/// Any of them turns TLS on. New connections follow changes to the files.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub(crate) struct Tls {
    /// The authorities to trust, in PEM. A server with this admits only clients that they have signed
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    tls_ca: Option<PathBuf>,

    /// This end's certificate and any intermediate ones, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "TLS")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "TLS")]
    tls_key: Option<PathBuf>,

    /// The authorities' lists of revoked certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_ca", help_heading = "TLS")]
    tls_crl: Option<PathBuf>,

    /// The name that a server's certificate must have, if not the host that is called
    #[arg(long, value_name = "NAME", help_heading = "TLS")]
    tls_name: Option<String>,

    /// Leaves packets on these links unencrypted and unauthenticated, if the other end does too
    #[arg(long, value_name = "LINK", value_delimiter = ',', help_heading = "TLS")]
    tls_unencrypted_on: Vec<LinkKind>,
}

impl Tls {
    pub(crate) fn is_on(&self) -> bool {
        *self != Self::default()
    }

    /// The settings for calling, if TLS is on.
    pub(crate) fn client(&self) -> anyhow::Result<Option<ClientTlsConfig>> {
        if !self.is_on() {
            return Ok(None);
        }
        let authority = self.authority().context("calling over TLS needs --tls-ca")?;
        let mut config = ClientTlsConfig::new().ca_certificate(authority);
        config = self.identity().into_iter().fold(config, ClientTlsConfig::identity);
        config = self.revocation_list().into_iter().fold(config, ClientTlsConfig::revocation_list);
        config = self.tls_name.iter().fold(config, ClientTlsConfig::domain_name);
        let links = self.tls_unencrypted_on.iter().copied();
        Ok(Some(links.fold(config, ClientTlsConfig::unencrypted_on)))
    }

    /// The settings for serving, if TLS is on.
    pub(crate) fn server(&self) -> anyhow::Result<Option<ServerTlsConfig>> {
        if !self.is_on() {
            return Ok(None);
        }
        let identity = self.identity().context("serving TLS needs --tls-cert and --tls-key")?;
        let mut config = ServerTlsConfig::new().identity(identity);
        config = self.authority().into_iter().fold(config, ServerTlsConfig::client_ca_root);
        config = self.revocation_list().into_iter().fold(config, ServerTlsConfig::revocation_list);
        let links = self.tls_unencrypted_on.iter().copied();
        Ok(Some(links.fold(config, ServerTlsConfig::unencrypted_on)))
    }

    pub(crate) fn secure_channel(&self, channel: ChannelBuilder) -> anyhow::Result<ChannelBuilder> {
        Ok(self.client()?.into_iter().try_fold(channel, ChannelBuilder::tls_config)?)
    }

    pub(crate) fn secure_server(&self, server: ServerBuilder) -> anyhow::Result<ServerBuilder> {
        Ok(self.server()?.into_iter().try_fold(server, ServerBuilder::tls_config)?)
    }

    /// The same options, for a server in another process.
    pub(crate) fn to_arguments(&self) -> Vec<OsString> {
        let files = [
            ("ca", &self.tls_ca),
            ("cert", &self.tls_cert),
            ("key", &self.tls_key),
            ("crl", &self.tls_crl),
        ];
        let files = files.into_iter().filter_map(|(name, path)| {
            let mut argument = OsString::from(format!("--tls-{name}="));
            argument.push(path.as_ref()?);
            Some(argument)
        });
        let links = self.tls_unencrypted_on.iter();
        files.chain(links.map(|link| format!("--tls-unencrypted-on={link}").into())).collect()
    }

    fn authority(&self) -> Option<Certificate> {
        self.tls_ca.as_ref().map(Certificate::from_pem_file)
    }

    fn identity(&self) -> Option<Identity> {
        Some(Identity::from_pem_files(self.tls_cert.as_ref()?, self.tls_key.as_ref()?))
    }

    fn revocation_list(&self) -> Option<RevocationList> {
        self.tls_crl.as_ref().map(RevocationList::from_pem_file)
    }
}
