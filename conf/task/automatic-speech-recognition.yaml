_target_: runner.tasks.speech_recognition.SpeechRecognition
name: automatic-speech-recognition
language: null
