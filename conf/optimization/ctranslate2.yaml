_target_: runner.backends.ctranslate2.CTranslate2
name: ctranslate2
python: null
attention: auto
