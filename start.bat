@echo off
rem Double-click to set Solotron up and open the web UI. Arguments are passed on.
setlocal
rem From 3.8 on, start.py itself looks for a Python that fits.
set "CHECK=import importlib.metadata"
rem With pyenv-win, python is a .bat file, which comes back here only from a "call".
set "PYTHON=python"
call python -c "%CHECK%" >nul 2>nul
if "%ERRORLEVEL%"=="0" goto run
set "PYTHON=py -3"
call py -3 -c "%CHECK%" >nul 2>nul
if "%ERRORLEVEL%"=="0" goto run
echo Solotron needs Python 3.11 to 3.14. Get it from https://www.python.org/downloads/ 1>&2
set "RESULT=1"
goto end

:run
rem "call" would change percent signs and carets in arguments. Without any, the pause below needs it.
if "%~1"=="" set "PYTHON=call %PYTHON%"
%PYTHON% "%~dp0start.py" %*
set "RESULT=%ERRORLEVEL%"

:end
rem After a double click, keep the window open so that an error can be read.
if "%~1"=="" if not "%RESULT%"=="0" if not "%RESULT%"=="130" pause
exit /b %RESULT%
