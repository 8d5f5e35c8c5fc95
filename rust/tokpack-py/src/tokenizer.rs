use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tokpack_core::pipeline;
use tokpack_encode::{EncoderPool, SpecialTokens};

use crate::convert::{TokenizerError, from_json};

#[pyclass(frozen, module = "tokpack._native")]
pub struct Tokenizer(pub Arc<tokpack_encode::Tokenizer>);

fn exception(error: impl ToString) -> PyErr {
    TokenizerError::new_err(error.to_string())
}

#[pymethods]
impl Tokenizer {
    #[new]
    #[pyo3(signature = (json, use_kernel = true))]
    fn new(py: Python, json: &[u8], use_kernel: bool) -> PyResult<Self> {
        let json = std::str::from_utf8(json).map_err(exception)?.trim_start_matches('\u{feff}');
        let load = if use_kernel {
            tokpack_encode::Tokenizer::from_json
        } else {
            tokpack_encode::Tokenizer::from_json_with_library
        };
        Ok(Self(py.detach(|| load(json)).map_err(exception)?.into()))
    }

    #[getter]
    fn engine(&self) -> &'static str {
        self.0.engine_name()
    }

    #[getter]
    fn vocab_size(&self) -> u32 {
        self.0.vocab_size()
    }

    #[getter]
    fn prefix(&self) -> Vec<u32> {
        self.0.prefix().into()
    }

    fn token_id(&self, token: &str) -> Option<u32> {
        self.0.token_id(token)
    }

    /// The ids of each text, without special tokens around them.
    fn encode(&self, py: Python, texts: Vec<String>) -> PyResult<Vec<Vec<u32>>> {
        let pool = EncoderPool::new(self.0.clone(), 1);
        let encode = |text: &String| {
            let mut ids = Vec::new();
            pool.encoder().encode(text, SpecialTokens::Match, &mut ids).map(|()| ids)
        };
        py.detach(|| texts.iter().map(encode).collect::<Result<_, _>>()).map_err(exception)
    }

    fn decode(&self, py: Python, ids: Vec<u32>) -> PyResult<String> {
        py.detach(|| self.0.decode(&ids)).map_err(exception)
    }
}

#[pyclass(frozen, module = "tokpack._native")]
pub struct Encoding(pub Arc<pipeline::Encoding>);

#[pymethods]
impl Encoding {
    #[new]
    fn new(tokenizer: &Tokenizer, files: Vec<(String, PyBackedBytes)>, settings: &str) -> PyResult<Self> {
        let tokenizer_files = files.into_iter().map(|(name, bytes)| (name, bytes.to_vec())).collect();
        Ok(Self(
            pipeline::Encoding { tokenizer: tokenizer.0.clone(), tokenizer_files, settings: from_json(settings)? }
                .into(),
        ))
    }
}

#[pyfunction]
pub fn fingerprint(data: &[u8]) -> String {
    tokpack_core::digest::fingerprint(data)
}
