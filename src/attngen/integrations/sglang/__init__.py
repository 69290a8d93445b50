"""SGLang's back end `attngen`. SGLang finds it through `attngen_sglang`; there is nothing to import."""
